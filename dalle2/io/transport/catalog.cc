#include "dalle2/io/transport/catalog.h"

#include "dalle2/base/logging.h"
#include "dalle2/io/transport/catalog.pb.h"

namespace dalle2 {

std::optional<Catalog::Answer> Catalog::Find(const std::string& question) const {
  const absl::MutexLock lock(mutex_);
  const auto found = answers_.find(question);
  return found == answers_.end() ? std::nullopt : std::optional(found->second);
}

void Catalog::Add(const std::string& question, Answer answer) {
  const absl::MutexLock lock(mutex_);
  if (std::ssize(answer.contents) > room_for_contents_) return;
  room_for_contents_ -= std::ssize(answer.contents);
  answers_[question] = std::move(answer);
}

void Catalog::StartKeepingContents() {
  const absl::MutexLock lock(mutex_);
  room_for_contents_ = 256 << 20;
}

std::string Catalog::StopAndSerialize() {
  const absl::MutexLock lock(mutex_);
  room_for_contents_ = 0;
  RemoteAnswers all;
  for (const auto& [question, answer] : answers_) {
    RemoteAnswer& sent = *all.add_answers();
    sent.set_question(question);
    sent.set_contents(answer.contents);
    for (const FolderEntry& entry : answer.entries) {
      RemoteAnswer::Entry& sent_entry = *sent.add_entries();
      sent_entry.set_name(entry.name);
      sent_entry.set_is_folder(entry.is_folder);
      sent_entry.set_bytes(entry.info.bytes);
      sent_entry.set_stamp(entry.info.stamp);
    }
  }
  return all.SerializeAsString();
}

void Catalog::Merge(const std::string& serialized) {
  RemoteAnswers all;
  CHECK(all.ParseFromString(serialized));
  const absl::MutexLock lock(mutex_);
  for (const RemoteAnswer& sent : all.answers()) {
    Answer answer = {.contents = sent.contents()};
    for (const RemoteAnswer::Entry& entry : sent.entries())
      answer.entries.push_back({entry.name(), entry.is_folder(), {entry.bytes(), entry.stamp()}});
    answers_[sent.question()] = std::move(answer);
  }
}

}  // namespace dalle2

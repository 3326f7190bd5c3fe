#pragma once

namespace dalle2 {

// The commit that was built, with "-dirty" if files had changed. Only this one small file is rebuilt when it moves.
const char* Commit();

}  // namespace dalle2

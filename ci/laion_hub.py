"""For ci/docs: a hub on loopback that has the small models of dalle2/tests/testdata/laion, and a tiny ViT-L/14.

Run it as: tools/python ci/laion_hub.py FOLDER
It makes that folder, writes its address into FOLDER/endpoint, and serves until it is stopped.
"""

import functools
import hashlib
import json
import shutil
import sys
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from smoke.tiny_encoders import write_clip

MODELS = Path(__file__).resolve().parent.parent / "dalle2/tests/testdata/laion/hub"
CLIP = "timm/vit_large_patch14_clip_224.openai"


def entry_of(file: Path, repository: Path) -> dict[str, object]:
    path, contents = str(file.relative_to(repository)), file.read_bytes()
    return {"type": "file", "path": path, "size": len(contents), "lfs": {"oid": hashlib.sha256(contents).hexdigest()}}


class Hub(SimpleHTTPRequestHandler):
    def do_GET(self) -> None:
        parts = self.path.strip("/").split("/")
        if parts[:2] != ["api", "models"]:
            self.path = self.path.replace("/resolve/main/", "/")
            super().do_GET()
            return
        # /api/models/OWNER/NAME, or /api/models/OWNER/NAME/tree/main/FOLDER.
        repository = Path(self.directory, *parts[2:4])
        files = filter(Path.is_file, repository.joinpath(*parts[6:]).glob("*"))
        answer = [entry_of(file, repository) for file in files] if parts[4:] else {"sha": "c0ffee"}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def main(folder: Path) -> None:
    shutil.copytree(MODELS, folder)
    (folder / CLIP).parent.mkdir()
    write_clip(folder / CLIP, width=8, context_length=6)
    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Hub, directory=str(folder)))
    (folder / "endpoint").write_text(f"http://127.0.0.1:{server.server_port}")
    server.serve_forever()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

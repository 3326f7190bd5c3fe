"""Prints how many test cases passed and failed, from Bazel's event file. A skipped case counts as neither."""

import json
import sys
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def count(events: Path) -> tuple[int, int]:
    passed = failed = 0
    for line in events.read_text().splitlines():
        result = json.loads(line).get("testResult", {})
        failed_before = failed
        for output in result.get("testActionOutput", []):
            if output["name"] != "test.xml":
                continue
            for case in ElementTree.parse(unquote(urlparse(output["uri"]).path)).iter("testcase"):
                if case.find("failure") is not None or case.find("error") is not None:
                    failed += 1
                elif case.find("skipped") is not None or case.get("status") == "notrun":
                    print(f"skipped: {case.get('classname')}.{case.get('name')}", file=sys.stderr)
                else:
                    passed += 1
        if result and result.get("status") != "PASSED" and failed == failed_before:
            failed += 1
    return passed, failed


if __name__ == "__main__":
    print(*count(Path(sys.argv[1])))

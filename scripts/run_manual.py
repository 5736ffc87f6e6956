"""Run a page's `sh` and `python` blocks in the current directory: python scripts/run_manual.py PAGE [FIRST [END]]

FIRST and END choose blocks as a Python slice does. Training is limited to 12 seconds, with no export criterion.
"""

import re
import subprocess
import sys
from pathlib import Path


def main(page: Path, first: int = 0, end: int | None = None) -> None:
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)[first:end]
    if not blocks:
        sys.exit(f"{page} has no such blocks.")
    script = ["set -ex"]
    for language, code in blocks:
        if language == "python":
            script.append(f"python - <<'END'\n{code}END")
        else:
            # `set -e` lets a failure pass anywhere in an && chain but at its end.
            script.append(
                re.sub(r"--(max_minutes|steps)=[\d.]+", "--max_minutes=0.2 --norequire_learning", code).replace(
                    " && ", "\n"
                )
            )
    sys.exit(subprocess.run(["bash", "-c", "\n".join(script)]).returncode)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))

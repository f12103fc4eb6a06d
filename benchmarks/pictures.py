"""Draw the pictures that the user's pages show. The report's needs Chromium on the path."""

import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import tdformer
from tdformer.report.tuning import search_chart

ROOT = Path(__file__).parent.parent
FIGURES = ROOT / "docs/figures"
_TOP_OF_PAGE = "1040,505"  # in pixels
_PLANT_ROWS = 10_000
_GAINS = {"kp": (0.2, 8), "ki": (0.01, 1)}


def printed_by(*arguments: object) -> str:
    command = [sys.executable, "-m", "tdformer", *map(str, arguments)]
    return subprocess.check_output(command, encoding="utf-8")


def report(picture: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        printed = printed_by("demo", "--report", page)
        # Its sandbox does not start in a container, and the page is our own.
        browser = ["chromium", "--headless", "--no-sandbox", "--hide-scrollbars"]
        options = [f"--user-data-dir={folder}", f"--window-size={_TOP_OF_PAGE}"]
        subprocess.run([*browser, *options, f"--screenshot={picture}", page.as_uri()], check=True)
    return printed


def learning(picture: Path) -> str:
    return printed_by("learn", "MountainCar-v0", "--steps", 4000, "--plot", picture)


def tuning(picture: Path) -> str:
    plant = runpy.run_path(str(ROOT / "examples/plant.py"))
    found = tdformer.tune(plant["historian_log"](_PLANT_ROWS), plant["GAMMA"], plant["pi"], _GAINS)
    picture.write_bytes(search_chart(found))
    return str(found)


def main() -> None:
    for draw in (report, learning, tuning):
        name = f"{draw.__name__}.png"
        printed = draw(FIGURES / name)
        print(f"The run behind [{name}](../../docs/figures/{name}):\n")
        print(f"```text\n{printed.strip()}\n```\n")


if __name__ == "__main__":
    main()

import json
import subprocess
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "app/perdure"
VENDOR = PACKAGE / "console/vendor"


def test_wheel_contains_all_static_files(tmp_path):
    subprocess.run(["uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path], cwd=ROOT, check=True)
    files = [file for directory in ("console", "web/reference") for file in (PACKAGE / directory).rglob("*.*")]
    expected_names = {file.relative_to(PACKAGE.parent).as_posix() for file in files}
    assert "perdure/console/index.html" in expected_names
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert expected_names - set(wheel.namelist()) == set()


def test_vendored_packages_pinned_licensed_and_documented():
    page = (ROOT / "docs/console.md").read_text(encoding="utf-8")
    for name, version in json.loads((VENDOR / "package.json").read_text())["dependencies"].items():
        assert version.replace(".", "").isdigit(), name
        assert (VENDOR / "licenses" / f"{name.rpartition('/')[2]}.txt").stat().st_size > 0
        assert f"`{name}`" in page

"""Installs fusec as users do, each time into a fresh environment, and uses it with no compiler.

    python tools/check_packaging.py           # Every case: a few minutes, and 2 GB of downloads.
    python tools/check_packaging.py wheel     # What tools/check runs.

It needs only the standard library. The case `git` installs the last commit, and the others a wheel
of the working tree.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
JOBS = ROOT / "tools" / "installed"
EXTRAS = ("onnx", "blas", "cuda", "torch")
CASES = ("wheel", "git", "types", "hints", *EXTRAS)
UNSET = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV")
OUTSIDE = {name: value for name, value in os.environ.items() if name not in UNSET}


def pinned(package: str) -> str:
    """Returns the requirement for the version of a package that the tests use."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return next(x for x in project["optional-dependencies"]["dev"] if x.startswith(f"{package}=="))


class Environment:
    def __init__(self, folder: Path) -> None:
        venv.create(folder, symlinks=True)
        self.folder, self.bin = folder, folder / "bin"

    def pip(self, *words: str) -> None:
        command = [sys.executable, "-m", "pip", "--python", str(self.bin / "python"), *words]
        subprocess.run([*command, "--quiet", "--no-compile"], env=OUTSIDE, check=True)

    def attempt(self, *words: str | Path) -> subprocess.CompletedProcess[str]:
        """Runs a command outside the checkout, with only the environment's commands on PATH."""
        variables = OUTSIDE | {"PATH": str(self.bin), "FUSEC_CACHE_DIR": str(self.folder / "cache")}
        return subprocess.run(words, cwd=self.folder, env=variables, capture_output=True, text=True)

    def run(self, *words: str | Path) -> None:
        if (done := self.attempt(*words)).returncode:
            sys.exit(f"{shlex.join(map(str, words))} failed:\n{done.stdout}{done.stderr}")

    def run_main_job(self) -> None:
        example = ROOT / "examples" / "bn_add_relu_grad.mlir"
        self.run("fusec", "run", example, "--size", "N=2", "--check")
        self.run("fusec", "optimize", example, "--parameters", "random", "-o", "saved")
        self.run("fusec", "run", "saved", "--size", "N=2", "--check")
        self.run("fusec-opt", example, "--pass-pipeline=fuse")
        self.run("python", JOBS / "core.py")

    def hint(self, extra: str) -> list[str]:
        """Returns the arguments for pip that fusec suggests when the extra is missing."""
        complaint = self.attempt("python", JOBS / f"with_{extra}.py").stderr
        if not (found := re.search(r"FusecError: .*run: pip (install .*)", complaint)):
            sys.exit(f"no install command is given for {extra}:\n{complaint}")
        return shlex.split(found[1])


def check(case: str, wheel: Path, home: Environment) -> None:
    if case in EXTRAS:
        home.pip("install", f"{wheel}[{case}]", *[pinned("torch")] * (case == "torch"))
        home.run("python", JOBS / f"with_{case}.py")
    elif case == "types":
        home.pip("install", str(wheel), pinned("mypy"))
        home.run("mypy", "--strict", JOBS / "typed.py")
    elif case == "hints":
        home.pip("install", str(wheel))
        # Nobody can ask for the torch back end without torch.
        for extra in (each for each in EXTRAS if each != "torch"):
            home.pip(*home.hint(extra))
            home.run("python", JOBS / f"with_{extra}.py")
    else:
        home.pip("install", f"git+{ROOT.as_uri()}" if case == "git" else str(wheel))
        home.run_main_job()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"some of: {', '.join(CASES)}")
    cases = parser.parse_args().cases or CASES
    if unknown := set(cases) - set(CASES):
        parser.error(f"no such case: {min(unknown)}")
    with tempfile.TemporaryDirectory(prefix="fusec-wheel-") as built:
        build = [
            sys.executable,
            "-m",
            "pip",
            "wheel",
            "--quiet",
            "--no-deps",
            "-w",
            built,
            str(ROOT),
        ]
        subprocess.run(build, env=OUTSIDE, check=True)
        (wheel,) = Path(built).glob("*.whl")
        for case in cases:
            with tempfile.TemporaryDirectory(prefix=f"fusec-{case}-") as folder:
                check(case, wheel, Environment(Path(folder)))
            print(f"packaging: {case} passed", flush=True)


if __name__ == "__main__":
    main()

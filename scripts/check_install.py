"""Install the last commit into a new environment outside the clone, and use it there as a new user would.

First without extras, where whatever needs one must say how to get it. Then with them, where the pages of the manual
that need them must run. The demo runs once: with the extras, or before them if --read-only is given.
"""

import argparse
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent
FIT = ("zipfact", "fit", "examples/visits.csv", "--model", "bpf", "--factors", "2")
PAGES = {"pyro": "own-model.md", "dask": "cluster.md"}  # whose code needs each extra


class Machine:
    """A new environment, an empty home, and a working folder that has only the examples."""

    def __init__(self, folder: Path, python: str) -> None:
        self.clone, self.environment, self.home, self.work = (
            folder / name for name in ("clone", "env", "home", "work")
        )
        self.prefix: list[str] = []
        subprocess.run(["git", "clone", "--quiet", ROOT, self.clone], check=True)
        subprocess.run([python, "-m", "venv", self.environment], check=True)
        shutil.copytree(self.clone / "examples", self.work / "examples")
        self.home.mkdir()

    def pip(self, *arguments: str | Path) -> None:
        subprocess.run([self.environment / "bin" / "pip", "--quiet", *arguments], cwd=self.work, check=True)

    def pin_lowest(self) -> None:
        """Hold each dependency to the lowest version that is stated for it. PyTorch has its pin already."""
        project = tomllib.loads((self.clone / "pyproject.toml").read_text())["project"]
        extras = project["optional-dependencies"]
        stated = [*project["dependencies"], *extras["pyro"], *extras["dask"]]
        pins = [re.sub(r"(\[.*\])?>=", "==", one) for one in stated if ">=" in one and "torch" not in one]
        with (self.clone / "constraints-dev.txt").open("a") as constraints:
            print(*pins, sep="\n", file=constraints)

    def install(self, source: str, extras: str = "") -> None:
        # Without --no-compile most of the time goes on modules that nothing here imports.
        constraints = self.clone / "constraints-dev.txt"
        self.pip("install", "--no-compile", "--constraint", constraints, f"zipfact[{extras}] @ {source}")

    def run(self, program: str, *arguments: str, status: int = 0, says: str = "") -> str:
        variables = {"HOME": str(self.home), "PATH": os.environ["PATH"]}
        command, began = [*self.prefix, str(self.environment / "bin" / program), *arguments], time.perf_counter()
        ran = subprocess.run(command, cwd=self.work, env=variables, capture_output=True, text=True)
        output, shown = ran.stdout + ran.stderr, " ".join([program, *arguments])
        if ran.returncode != status or says not in output:
            sys.exit(f"{output}\nFAILED: {shown} should exit with {status} and say {says!r}; it gave {ran.returncode}.")
        print(f"ok  {shown}  ({time.perf_counter() - began:.0f} s)", flush=True)
        return output

    def demo(self) -> None:
        self.run("zipfact", "demo", "--report", "demo.html", says="The report is in demo.html")

    def run_page(self, name: str) -> None:
        blocks = re.findall(r"```python\n(.*?)```", (self.clone / "docs" / name).read_text("utf-8"), re.DOTALL)
        script = self.work / Path(name).with_suffix(".py")
        script.write_text("\n".join(blocks), "utf-8")
        self.run("python", script.name)

    @contextmanager
    def read_only(self) -> Iterator[None]:
        """Neither the package's folder nor the home can be written, which is tried to be sure."""
        package = next(self.environment.glob("lib/*/site-packages/zipfact"))
        for cache in [*package.rglob("__pycache__"), *self.home.iterdir()]:
            shutil.rmtree(cache)
        subprocess.run(["chmod", "-R", "a-w", package, self.home], check=True)
        if os.geteuid() == 0:  # root ignores permissions until it gives that power up
            self.prefix = ["setpriv", "--inh-caps=-dac_override", "--bounding-set=-dac_override"]
        try:
            for folder in (package / "inference" / "kernels", self.home):
                self.run("python", "-c", f"open({str(folder / 'probe')!r}, 'w')", status=1, says="PermissionError")
            yield
        finally:
            self.prefix = []
            subprocess.run(["chmod", "-R", "u+w", package, self.home], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter to install for")
    parser.add_argument("source", choices=("wheel", "git"))
    parser.add_argument("--extras", default="", help="pyro, dask or pyro,dask")
    parser.add_argument("--read-only", action="store_true", help="run the demo with nowhere to keep compiled code")
    parser.add_argument("--lowest", action="store_true", help="with the lowest stated version of each dependency")
    asked = parser.parse_args()

    with TemporaryDirectory() as folder:
        machine = Machine(Path(folder), asked.python)
        source = f"git+{machine.clone.as_uri()}"
        if asked.source == "wheel":
            machine.pip("wheel", "--no-deps", "--wheel-dir", folder, machine.clone)
            source = next(Path(folder).glob("*.whl")).as_uri()
        if asked.lowest:
            machine.pin_lowest()
        machine.install(source)
        print(machine.run("python", "--version").strip(), "from", asked.source, "without extras", flush=True)
        machine.run(*FIT, "--method", "pyro-svi", status=2, says='".[pyro]"')
        with socket.create_server(("127.0.0.1", 0)) as own:  # so that the address is nobody else's
            machine.run(*FIT, "--scheduler", f"tcp://127.0.0.1:{own.getsockname()[1]}", status=2, says='".[dask]"')
        machine.run(*FIT, "-o", "m.zipfact")
        machine.run("zipfact", "recommend", "m.zipfact", "--all", says="user,rank,item,score")
        if asked.read_only:
            with machine.read_only():
                machine.demo()

        if asked.extras:
            machine.install(source, asked.extras)
            print("with", asked.extras, flush=True)
            for extra in asked.extras.split(","):
                machine.run_page(PAGES[extra])
        if not asked.read_only:
            machine.demo()


if __name__ == "__main__":
    main()

"""The tutorials' programs run, and the pages quote the code and the errors as they are."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import peerheap
from programs import run

ROOT = Path(__file__).parents[2]
TUTORIALS = sorted((ROOT / "docs/tutorials").glob("*.md"))
BUILT = Path(peerheap.__file__).with_name("bin").joinpath("peerheap").resolve().parent


def blocks(page, *languages):
    return re.findall(rf"```(?:{'|'.join(languages)})\n(.*?)```", page.read_text(), re.DOTALL)


def command_of(tutorial):
    [line] = blocks(tutorial, "sh")
    words = [word.replace("build/bin", str(BUILT)) for word in shlex.split(line)]
    if words[0] == "torchrun":
        return [sys.executable, "-m", "torch.distributed.run", *words[1:]]
    if not Path(words[-1]).exists():
        pytest.skip(f"{words[-1]} has not been built")
    if words[0] == "mpirun":
        return [shutil.which("mpirun.openmpi") or "mpirun", "--allow-run-as-root", "--oversubscribe", *words[1:]]
    return words


@pytest.mark.parametrize(
    ("tutorial", "settings"),
    [
        *(pytest.param(page, {"CUDA_VISIBLE_DEVICES": ""}, id=page.stem) for page in TUTORIALS),
        pytest.param(TUTORIALS[0], {}, id="1-pytorch-on-a-gpu", marks=pytest.mark.gpu),
    ],
)
def test_a_tutorial_prints_what_it_says(tutorial, settings):
    status, output = run(*command_of(tutorial), cwd=ROOT, env=os.environ | settings)
    [promised] = blocks(tutorial, "text")
    assert (status, set(promised.splitlines()) - set(output.splitlines())) == (0, set()), output


@pytest.mark.parametrize("tutorial", TUTORIALS, ids=lambda page: page.stem)
def test_a_tutorial_quotes_its_programs(tutorial):
    files = [tutorial.parent / path for path in re.findall(r"\]\((\S+\.(?:py|[ch]pp|cu))\)", tutorial.read_text())]
    programs = " ".join(" ".join(file.read_text().split()) for file in files)
    quoted = [" ".join(block.split()) for block in blocks(tutorial, "python", "cpp")]
    assert quoted
    assert [block for block in quoted if block not in programs] == []


def test_troubleshooting_quotes_real_messages():
    source = "".join(file.read_text() for files in ("src/**/*.cpp", "python/**/*.py") for file in ROOT.glob(files))
    source = re.sub(r'"\s+"', "", source)
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert quoted
    assert [words for words in quoted if words not in source] == []

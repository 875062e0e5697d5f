"""The reference pages list exactly what is public, so a change to the API fails here until its page changes too."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODULES = ["peerheap", "peerheap.torch", "peerheap.pipeline", "peerheap.triton", "peerheap.compat.apex"]
MADE_BY_THE_LIBRARY = {"Buffer", "Communicator", "Experts", "FutureTensor", "Halo", "Request", "Routed"}
PAGES = sorted(
    str(page.relative_to(ROOT)) for pattern in ("*.md", "models/*.md", "docs/**/*.md") for page in ROOT.glob(pattern)
)


def entries(page):
    """The code in the first column of its tables."""
    return {code for cell in re.findall(r"^\| (.*?) \|", page, re.M) for code in re.findall(r"`(.*?)`", cell)}


def spelled(name, value):
    if not callable(value) or name in MADE_BY_THE_LIBRARY or (inspect.isclass(value) and issubclass(value, Exception)):
        return name
    parameters = inspect.signature(getattr(value, "fn", value)).parameters.values()  # Triton wraps a function
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"])
    return name + str(bare).replace("'", '"')


def members(cls, public):
    """Less those that are listed elsewhere: a public base's, a dataclass's fields, and PyTorch's hook for `repr`."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith("peerheap")]
    names = {name for base in bases for name in vars(base) if not name.startswith("_") or name == "__call__"}
    names -= {name for base in bases[1:] if base in public for name in dir(base)}
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return names - {field.name for field in fields} - {"extra_repr"}


def python_names(module_name):
    module = importlib.import_module(module_name)
    public = {name: getattr(module, name) for name in module.__all__}
    for name, value in public.items():
        yield spelled(name, value)
        if inspect.isclass(value):
            for member in members(value, public.values()):
                yield spelled(f"{name}.{member}", getattr(value, member))


@pytest.mark.parametrize("module", MODULES)
def test_the_python_page_has_each_name_and_signature(module):
    section = (ROOT / "docs/reference-python.md").read_text().split(f"\n## `{module}`\n")[1].split("\n## ")[0]
    assert entries(section) == set(python_names(module))


def headers():
    text = "".join(header.read_text() for header in sorted(ROOT.glob("include/peerheap/**/*.hpp")))
    return re.sub(r"//.*", "", text)


def cpp_names():
    """Those declared in namespace peerheap and in the public parts of its classes."""
    code = re.sub(r"^#.*|= \{\}|template <.*?>", "", headers(), flags=re.M)
    declared = r"\b(?:class|struct|enum(?! class)|concept|using) (\w+)\b(?!:)|(?<![<\w])(\w+)\(|constexpr .* (\w+) ="
    scopes = ["hidden"]  # for each brace that is open
    for statement, end in re.findall(r"([^{};]*)([{};])", code):
        if scopes[-1] != "hidden" and (access := re.findall(r"\b(public|protected|private):", statement)):
            scopes[-1] = access[-1]
        visible = scopes[-1] == "public"
        if visible and (found := re.search(declared, statement)):
            yield found[found.lastindex]
        if end == "}":
            scopes.pop()
        elif end == "{":
            opens = re.search(r"\b(namespace|class|struct) " if visible else "namespace peerheap", statement)
            scopes.append("public" if opens and "detail" not in statement else "hidden")


def test_the_cpp_page_has_each_name():
    listed = re.findall(r"\w+", " ".join(entries((ROOT / "docs/reference-cpp.md").read_text())))
    names = set(cpp_names())
    assert {"Communicator", "allocate", "Memory", "all_reduce", "wait_value", "rank_limit"} <= names
    assert names - set(listed) == set()


def test_the_headers_have_each_declaration_of_the_cpp_page():
    def plain(code):
        code = re.sub(r"\[\[nodiscard]]|\b(noexcept|inline)\b|(?<!#define )PEERHEAP_HOST_DEVICE|\s", "", code)
        return code.replace(",}", "}")

    page = (ROOT / "docs/reference-cpp.md").read_text().split("## Environment variables")[0]
    code = plain(headers())
    assert {entry for entry in entries(page) if plain(entry) not in code} == set()


def test_the_cpp_page_has_each_environment_variable():
    sources = [*ROOT.glob("src/**/*.[ch]pp"), *ROOT.glob("adapters/nccl/*.cpp"), *ROOT.glob("python/peerheap/**/*.py")]
    read = {name for source in sources for name in re.findall(r'"(PEERHEAP_\w+)"', source.read_text())}
    assert entries((ROOT / "docs/reference-cpp.md").read_text().split("## Environment variables")[1]) == read


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    return {f"{slug}-{repeat}" if repeat else slug for slug in slugs for repeat in range(slugs.count(slug))}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = ROOT / name
    broken = []
    for link in re.findall(r"]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []

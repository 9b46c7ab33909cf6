"""The boundaries of docs/design.md that import-linter cannot state. Each test lists the places that cross one."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import grimp
import pytest

import mlip

PACKAGE = Path(mlip.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in sorted(PACKAGE.rglob("*.py"))}
TREES = {name: ast.parse(text) for name, text in SOURCES.items()}


def mentions(pattern, inside="", allowed=()):
    """Return the lines that match, in the files under `inside` but not under any of `allowed`."""
    return [
        f"{name}:{number}: {line.strip()}"
        for name, text in SOURCES.items()
        if name.startswith(inside) and not name.startswith(allowed)
        for number, line in enumerate(text.splitlines(), 1)
        if re.search(pattern, line)
    ]


def nodes(*kinds):
    return [(name, node) for name, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kinds)]


def test_no_folder_has_more_than_15_modules():
    folders = {path.parent for path in PACKAGE.rglob("*.py")}
    assert [str(folder) for folder in folders if len(list(folder.glob("*.py"))) > 15] == []


def test_no_modules_import_each_other_even_for_types():
    graph = grimp.build_graph("mlip", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(SOURCES)  # a cycle raises


def test_only_inference_knows_of_the_members_of_a_committee():
    assert mentions(r"committee\.\w|\.members\[|\bCommittee\b", allowed=("inference/",)) == []


def test_no_other_module_assigns_an_attribute_of_a_potential():
    assigned = [
        f"{name}:{node.lineno}"
        for name, node in nodes(ast.Attribute)
        if isinstance(node.ctx, ast.Store) and re.search(r"(potential|member)(s\[.*\])?$", ast.unparse(node.value))
    ]
    assert assigned == []


def test_terms_do_not_know_the_potential():
    assert mentions(r"\bPotential\b", inside="models/terms/") == []


def test_no_parameter_is_named_outside_the_models():
    parts = "backbone|blocks|update|readouts?|embedding|conditioning|conditioned_readout"
    pattern = rf"""["'](({parts})\.[\w{{]|[\w.{{}}]+\.(weight|bias)["'])"""
    assert mentions(pattern, allowed=("models/", "nn/")) == []


def test_only_an_owned_folder_confirms_that_it_is_owned():
    assert mentions(r"\bconfirm\b|(?<!self)\._confirm\b", allowed=("system/owned_folder.py", "system/locks.py")) == []


def test_training_knows_no_run_folder_replay_or_cache():
    # A CUDA graph is replayed too.
    found = mentions(r"(?i)run_?folder|replay|(?<!functools\.)\bcache\b", "training/", ("training/cuda_graphs.py",))
    assert found == []


def test_only_the_upgrades_know_of_old_formats():
    upgrades = tuple(name for name in SOURCES if name.endswith("upgrades.py"))
    pattern = r"(?i)\bformat[ _-][1-9]\b|\b(earlier|older|old|first|past) (release|format|record)s?\b|earlier_scan"
    assert len(upgrades) == 2
    assert mentions(pattern, allowed=upgrades) == []


def test_a_public_class_has_a_name_of_its_own():
    places = defaultdict(list)
    for name, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and node.name[0] != "_" and "architectures/" not in name:
                places[node.name].append(name)
    assert {name: files for name, files in places.items() if len(files) > 1} == {}


@pytest.mark.parametrize("pattern", [r"(?i)(\b|_)pieces?(\b|_)", r"(?i)\b(guest|lookalikes?|board)\b"])
def test_words_that_meant_several_things_stay_out(pattern):
    assert mentions(pattern) == []


def test_a_docstring_is_no_fragment():
    fragment = r"(Of|And|With|Without|From|As|For|In|Or|Also|But|By|To|Those|Which|Whether|Like)\b|\["
    found = [
        f"{name}:{getattr(node, 'lineno', 1)}: {text.splitlines()[0]}"
        for name, node in nodes(ast.Module, ast.ClassDef, ast.FunctionDef)
        if (text := ast.get_docstring(node)) and re.match(fragment, text)
    ]
    assert found == []


def test_only_the_package_of_ranks_uses_torch_distributed():
    assert mentions(r"import.*\bdistributed\b|from torch.distributed", allowed=("parallel/",)) == []


def test_no_test_module_imports_another():
    texts = {path: path.read_text("utf-8") for path in Path(__file__).parent.rglob("*.py")}
    assert [str(path) for path, text in texts.items() if re.search(r"(?m)^from tests\S*\.test_", text)] == []

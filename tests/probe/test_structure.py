"""The probe has no import circle, no crowded folder, and no class name with a second meaning."""

import graphlib
import re
from collections import Counter
from pathlib import Path

import grimp

import mendrun

ROOT = Path(mendrun.__file__).parent


def test_no_module_imports_itself_by_way_of_others():
    graph = grimp.build_graph("mendrun", exclude_type_checking_imports=True, cache_dir=None)
    modules = graph.find_descendants("mendrun.probe")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises at a circle
    assert order.index("mendrun.probe.protocol") < order.index("mendrun.probe.start")


def test_no_folder_has_more_than_twenty_modules():
    files = [path for path in (ROOT / "probe").rglob("*.py") if path.name != "__init__.py"]
    assert max(Counter(path.parent for path in files).values()) <= 20


def test_its_class_names_are_used_once_in_all_of_mendrun():
    def classes(folder):
        texts = (path.read_text() for path in folder.rglob("*.py"))
        return Counter(name for text in texts for name in re.findall(r"(?m)^class (\w+)", text))

    everywhere = classes(ROOT)
    assert [name for name in classes(ROOT / "probe") if everywhere[name] > 1] == []

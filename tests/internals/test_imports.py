"""import-linter checks the layers, and circles among siblings. This covers `__init__` files too."""

import graphlib

import grimp


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("boat_ms", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("boat_ms.errors") < order.index("boat_ms")

"""Fails if a module of a package is in an import cycle: python .ci/cycles.py PACKAGE

Imports inside functions and under TYPE_CHECKING count, since they hide a cycle without removing it.
"""

import sys

import grimp


def shortest_cycle(graph: grimp.ImportGraph, module: str) -> tuple[str, ...] | None:
    """The shortest chain of imports that leads from a module back to itself."""
    imported = sorted(graph.find_modules_directly_imported_by(module) - {module})
    chains = [graph.find_shortest_chain(each, module) for each in imported]
    return min(((module, *chain) for chain in chains if chain), key=len, default=None)


def main(package: str) -> int:
    graph = grimp.build_graph(package, exclude_type_checking_imports=False, cache_dir=None)
    cycles = [cycle for module in sorted(graph.modules) if (cycle := shortest_cycle(graph, module))]
    for cycle in cycles:
        line = graph.get_import_details(importer=cycle[0], imported=cycle[1])[0]["line_number"]
        print(f"{cycle[0]}:{line} -> {' -> '.join(cycle[1:])}")
    print(f"{len(cycles)} of the {len(graph.modules)} modules of {package} are in an import cycle.")
    return 1 if cycles else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

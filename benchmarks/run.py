"""Run the benchmarks, each beside its peer, and print a table of ratios. Use a quiet machine."""

import argparse
import importlib

from harness import DATA, clear_outputs

BENCHMARKS = {"tall": "tall:rows", "memory": "tall:memory_rows", "chains": "chains:rows", "soak": "soak:rows"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(BENCHMARKS)}. By default, all")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is named {min(unknown)}")
    DATA.mkdir(parents=True, exist_ok=True)
    print("| Work | Peer | Tallgrass | Peer's | Ratio | Target | Notes |\n" + "| --- " * 7 + "|")
    for name in names:
        module, function = BENCHMARKS[name].split(":")
        for row in getattr(importlib.import_module(module), function)():
            target = row.target if row.met else f"{row.target}, **missed**"
            print(f"| {' | '.join([*row[:5], target, row.note])} |", flush=True)
        clear_outputs()


if __name__ == "__main__":
    main()

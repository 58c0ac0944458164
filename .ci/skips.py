"""Fails if a test was skipped in one pytest run and ran in no other: python .ci/skips.py EXCUSED REPORT...

Each REPORT is pytest's JUnit XML. EXCUSED lists the tests that CI cannot run, one a line, below comments that say why.
"""

import sys
from pathlib import Path
from xml.etree import ElementTree


def read_reports(reports: list[str]) -> tuple[set[str], dict[str, str]]:
    """The names of the tests and test modules that ran, and the reason for each that was skipped."""
    ran, skipped = set(), {}
    for report in reports:
        for case in ElementTree.parse(report).iter("testcase"):
            # A module that is skipped whole is reported as one case, with its name and no classname.
            module = case.attrib["classname"]
            name = f"{module}::{case.attrib['name']}" if module else case.attrib["name"]
            skip = case.find("skipped")
            if skip is None or skip.get("type") == "pytest.xfail":
                ran |= {name, module}
            else:
                skipped[name] = skip.text or skip.attrib["message"]
    return ran, skipped


def main(excused_file: str, *reports: str) -> int:
    lines = Path(excused_file).read_text().splitlines()
    excused = {line for line in lines if line and not line.startswith("#")}
    ran, skipped = read_reports(list(reports))
    never_ran = skipped.keys() - ran
    problems = [f"{name} ran in no stage: {skipped[name]}" for name in sorted(never_ran - excused)]
    problems += [
        f"{name} needs no excuse. Remove it from {excused_file}." for name in sorted(excused - never_ran)
    ]
    for problem in problems:
        print(problem)
    print(f"Skipped in some stage: {len(skipped)}. Run in none: {len(never_ran)}. Excused: {len(excused)}.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""`camix list`."""

import argparse
import ast

from camix.plugins import shipped


def list_command(args: argparse.Namespace) -> None:
    """Prints each shipped config and experiment, with the first line of its docstring."""
    for title, package in [("Configs", "camix.configs"), ("Experiments", "camix.experiments")]:
        print(title)
        for name, file in shipped(package).items():
            summary = str(ast.get_docstring(ast.parse(file.read_bytes()))).partition("\n")[0]
            print(f"  {name:<20}{summary}")

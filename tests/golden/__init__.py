"""Record the CLI's outputs of two checkouts, and check that no number differs.

    python -m tests.golden record --source CHECKOUT OUTPUT_DIRECTORY [--only NAME]
    python -m tests.golden compare EXPECTED ACTUAL [--only NAME] [--rename OLD=NEW]

Recordings are comparable only if they used the same inputs directory, machine and library
versions. The product is accessed through `cli.main` alone, so its internal names may change.
"""

"""Generate the manual's reference from the help texts, the config's schema and the docstrings."""

from lab.reference import commands, keys, python

# The generated files in docs/reference, each with the function that returns its text.
PAGES = {"commands.md": commands.page, "keys.md": keys.page, "python.md": python.page}

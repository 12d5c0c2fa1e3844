"""Write docs/commands.md from the commands' own help.

python -m tools.docs.command_page
"""

from tests.support.command_page import PAGE, page

if __name__ == "__main__":
    PAGE.write_text(page())

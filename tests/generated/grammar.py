"""Writing random Python from a grammar, in which each <name> stands for one of its choices."""

import re


def expanded(grammar, name, random):
    """Return the lines of one choice. A choice of several lines is indented as its <name> is."""
    text = f"<{name}>"
    while match := re.search(r"<([a-z]+)>", text):
        indent = re.match(" *", text[text.rfind("\n", 0, match.start()) + 1 :])[0]
        choice = random.choice(grammar[match[1]]).replace("\n", "\n" + indent)
        text = text[: match.start()] + choice + text[match.end() :]
    return text.splitlines()

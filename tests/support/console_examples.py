import re

from tests.support.requirements import CHECKOUT


def console_examples(file_name):
    """Each query by its title."""
    source = (CHECKOUT / "server/console" / file_name).read_text()
    return dict(re.findall(r'"([^"\n]*)": `\\\n(.*?)`', source, re.S))

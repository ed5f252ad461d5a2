import re

from tests.support.requirements import CHECKOUT


def console_examples(file_name):
    """Each query by its title, with the file's constants filled in."""
    source = (CHECKOUT / "server/console" / file_name).read_text()
    for name, _, text in re.findall(r'^const (\w+) = (["`])(.*?)\2;', source, re.M | re.S):
        source = source.replace("${" + name + "}", text)
    return dict(re.findall(r'"([^"\n]*)": `\\\n(.*?)`', source, re.S))

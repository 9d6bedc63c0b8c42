"""Parses the HTML file that `report` writes."""

from html.parser import HTMLParser


class ParsedPage(HTMLParser):
    """A page's elements in order, as (tag, attributes), and its texts by the tag that was opened last before them."""

    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.texts = {}
        self._last_tag = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._last_tag = tag

    def handle_data(self, text):
        self.texts.setdefault(self._last_tag, []).append(text)

    def images(self):
        """Return each image's URL by its alt text."""
        return {attributes["alt"]: attributes["src"] for tag, attributes in self.elements if tag == "img"}

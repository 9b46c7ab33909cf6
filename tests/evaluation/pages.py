"""Read a report as a browser would."""

from html.parser import HTMLParser
from pathlib import Path

HOSTILE = r"<script>alert(1)</script> $\frac{$ {{7*7}}"


class Page(HTMLParser):
    def __init__(self, path="evaluation/report.html"):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data

"""The HTML report in a real Chromium, which notes every error and every request."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from support import backend, cli

DESKTOP = {"viewport": {"width": 1200, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


def write_page(path, *journals):
    cli("report", *journals, "--html", path)
    return path


class Tab:
    def __init__(self, browser, path, **options):
        self.page, self.url, self.problems = browser.new_page(**options), path.as_uri(), []
        self.page.on("pageerror", self.problems.append)
        self.page.on("console", self._hear)
        self.page.on("request", lambda it: it.url.startswith(self.url) or self.problems.append(it))
        self.page.goto(self.url)
        self.wait()

    def _hear(self, said):
        """Chromium also complains of a touch that comes while an earlier swipe still scrolls."""
        if said.type == "error" and "Ignored attempt to cancel a touch" not in said.text:
            self.problems.append(said)

    def wait(self):
        self.page.wait_for_selector("body:not([aria-busy])")

    def reset(self):
        self.page.evaluate("location.hash = ''; draw(); hideTooltip()")
        return self.page


@contextmanager
def chromium():
    program = backend("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def traces(figure):
    """What a chart draws: the points and colour of each trace, by its name."""
    return figure.locator(".plot").evaluate(
        """plot => Object.fromEntries(plot.data.map(trace => [trace.name ?? "", {
            x: trace.x, y: trace.y, colour: trace.line?.color ?? trace.marker.color}]))"""
    )


def lines(page):
    return page.locator("#lines .line").all_inner_texts()


def contrast(element):
    """Of its text on its own background, as WCAG defines it."""
    colours = element.evaluate(
        """it => ["color", "backgroundColor"].map(
            name => getComputedStyle(it)[name].match(/[0-9.]+/g).map(Number))"""
    )

    def luminance(colour):
        parts = (part / 255 for part in colour)
        linear = (p / 12.92 if p <= 0.04045 else ((p + 0.055) / 1.055) ** 2.4 for p in parts)
        return sum(w * p for w, p in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)

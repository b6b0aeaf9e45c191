"""Our hidden modules, while two threads ask for them."""

import sys

from support import ROOT, run

RACE = """
import sys, threading
from rankscope_private_imports import PrivateImports

with PrivateImports():
    import outer

class Slow:
    has_raced = False

    def find_spec(self, name, path, target=None):
        if name == "inner" and not Slow.has_raced:
            Slow.has_raced = True
            (other := threading.Thread(target=__import__, args=["inner"])).start()
            other.join()

sys.meta_path.insert(1, Slow())
import outer, inner
print(Slow.has_raced, outer.inner is inner)
"""


def test_a_module_that_another_thread_imports_during_our_search_is_no_error(tmp_path):
    (tmp_path / "outer.py").write_text("import inner")
    (tmp_path / "inner.py").write_text("")
    (script := tmp_path / "race.py").write_text(RACE)
    boot = ROOT / "src/rankscope/_launchers/boot"
    assert run([sys.executable, "-S", script], PYTHONPATH=boot).stdout == "True True\n"

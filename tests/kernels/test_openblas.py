"""OpenBLAS is checked before anything is pointed at it."""

import os
import subprocess
import sys

import pytest

from mlx_hadamard.kernels.cpu import library, openblas

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux uses OpenBLAS")


class Faulty:
    """OpenBLAS, but one routine does nothing for the arguments that `skipped` picks."""

    def __init__(self, name, skipped):
        self.real, self.name, self.skipped = openblas.load(), name, skipped

    def __getattr__(self, name):
        routine = getattr(self.real, name)
        if name != f"scipy_{self.name}":
            return routine
        return lambda *args: None if self.skipped(args) else routine(*args)


@pytest.mark.parametrize(
    ("name", "skipped", "said"),
    [
        ("cblas_sgemm", lambda args: args[1] == args[2] == 111 and args[3] % 2, "sgemm"),
        ("cblas_sgemm", lambda args: args[3] * args[4] * args[5] > 100**3, "sgemm"),
        ("cblas_sgemm", lambda args: args[11].value == 1, "sgemm"),  # it adds to the output
        ("cblas_ssyrk", lambda args: args[3] > 64, "ssyrk"),
        ("spotrf_", lambda args: args[0] == b"L", "LAPACK"),
        ("strtri_", lambda args: args[0] == b"U", "LAPACK"),
    ],
)
def test_a_wrong_routine_is_given_to_nothing(monkeypatch, name, skipped, said):
    blas, redirected = Faulty(name, skipped), []
    monkeypatch.setattr(openblas, "_opened", lambda _: blas)
    monkeypatch.setattr(openblas._ctypes, "dlclose", lambda _: None)
    monkeypatch.setattr(library, "_redirect_mlx", lambda *args: redirected.append(args))
    monkeypatch.setattr(library, "failures", [])
    with pytest.warns(UserWarning, match=f"kernels are off.*{said} is wrong"):
        assert library.load.__wrapped__() is None
    assert not redirected


@pytest.mark.parametrize("chosen", [None, "Haswell"])
def test_only_code_that_the_user_did_not_choose_is_replaced(monkeypatch, chosen):
    """The variable is a stand-in, since some machines need the real one as it is."""
    variable, cores = "STAND_IN_CORETYPE", []
    faulty, real = Faulty("cblas_sgemm", lambda _: True), openblas.load()

    def opened(_):
        cores.append(os.environ.get(variable))
        return faulty if len(cores) == 1 else real

    monkeypatch.setattr(openblas, "_CORE_VARIABLE", variable)
    monkeypatch.setattr(openblas, "_opened", opened)
    monkeypatch.setattr(openblas._ctypes, "dlclose", lambda _: None)
    if chosen:
        monkeypatch.setenv(variable, chosen)
        with pytest.raises(OSError, match="sgemm is wrong"):
            openblas.load()
        assert cores == [chosen]
    else:
        assert openblas.load() is real
        assert cores in ([None, "NEHALEM"], [None, "ARMV8"])
    assert os.environ.get(variable) == chosen


@pytest.mark.skipif("OPENBLAS_CORETYPE" in os.environ, reason="a chosen core is never replaced")
def test_wrong_code_for_this_processor_gives_way_to_the_plainest():
    script = f"""
import ctypes, os, runpy
module = runpy.run_path({openblas.__file__!r})["load"].__globals__
check, verdicts = module["wrong_routine"], ["sgemm"]
module["wrong_routine"] = lambda blas: verdicts.pop() if verdicts else check(blas)
name = module["load"]().scipy_openblas_get_corename
name.restype = ctypes.c_char_p
assert "OPENBLAS_CORETYPE" not in os.environ
print(name().decode().lower())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() in ("nehalem", "armv8")

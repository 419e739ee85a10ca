import types

from unmask import system


def test_a_macs_efficiency_cores_are_no_threads(monkeypatch):
    def sysctlbyname(name, value, *_):
        value.contents.value = {b"hw.perflevel0.physicalcpu": 6}[name]

    monkeypatch.setattr("ctypes.CDLL", lambda _: types.SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr("sys.platform", "darwin")
    assert system.default_threads() == 6

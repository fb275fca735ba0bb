"""Data that change or are freed after the model is built, however the function reaches them."""

import copy
import dataclasses
import functools
import gc
import os
import pickle
import tempfile

import fault_cases as cases
import numpy as np
import pytest

import fastelbo as fe
from fastelbo import reference


class Study:
    def __init__(self, group, y):
        self.group, self.y = group, y

    def __call__(self):
        cases.grouped_model(self.group, self.y)

    def model(self):
        self()


@dataclasses.dataclass
class Record:
    group: np.ndarray
    y: np.ndarray

    def model(self):
        cases.grouped_model(self.group, self.y)


class SlottedStudy:
    __slots__ = ("group", "y")
    __init__ = Study.__init__


class Project:
    def __init__(self, study):
        self.study, self.itself = study, self

    def model(self):
        self.study()


def study_model(study):
    cases.grouped_model(study.group, study.y)


def make_closure_model(study):
    return fe.Model(lambda: study_model(study))


PICKLABLE = {
    "arguments": lambda *data: fe.Model(cases.grouped_model, *data),
    "callable": lambda *data: fe.Model(Study(*data)),
    "method": lambda *data: fe.Model(Study(*data).model),
    "dataclass method": lambda *data: fe.Model(Record(*data).model),
    "nested object": lambda *data: fe.Model(Project(Study(*data)).model),
    "object with slots": lambda *data: fe.Model(study_model, SlottedStudy(*data)),
    "object argument": lambda *data: fe.Model(study_model, Study(*data)),
}
ROUTES = PICKLABLE | {
    "closure": lambda group, y: fe.Model(lambda: cases.grouped_model(group, y)),
    "dataclass in a closure": lambda *data: make_closure_model(Record(*data)),
    "object in a closure": lambda *data: make_closure_model(Study(*data)),
}


def estimate_guide_elbo(model):
    return fe.elbo(model, fe.Guide(cases.grouped_guide), draws=16, seed=0).value


@pytest.mark.parametrize("route", ROUTES)
def test_changes_reach_neither_the_kernel_nor_a_later_trace(route):
    group, y = cases.make_data()
    model, unchanged_model = ROUTES[route](group, y), cases.make_model()
    group[:], y[:] = group[::-1].copy(), 100.0
    z = np.ones((2, 5))
    np.testing.assert_array_equal(model.log_density(z), unchanged_model.log_density(z))
    assert estimate_guide_elbo(model) == estimate_guide_elbo(unchanged_model)
    if route in PICKLABLE:
        np.testing.assert_array_equal(
            pickle.loads(pickle.dumps(model)).log_density(z), unchanged_model.log_density(z)
        )


def test_models_of_one_object_keep_the_fold_that_each_was_built_on():
    study, models = Study(None, None), []
    for fold in range(3):
        study.group, study.y = cases.make_data(fold)
        models.append(fe.Model(study.model))
    assert [estimate_guide_elbo(model) for model in models] == [
        estimate_guide_elbo(cases.make_model(fold)) for fold in range(3)
    ]
    assert estimate_guide_elbo(models[0].with_data()) == estimate_guide_elbo(models[2])


def test_a_fit_outlives_its_data_and_its_name_for_the_model():
    group, y = cases.make_data()
    fit = fe.fit(fe.Model(cases.grouped_model, group, y), seed=0)
    group[:] = 2**40
    del group, y
    gc.collect()
    allocations = [np.full(30, 2**40) for _ in range(1000)]  # reuses the freed memory
    assert cases.summarise_fit(fit) == cases.fit_and_summarise(cases.make_model())
    assert all((array == 2**40).all() for array in allocations)


def write_memory_map(path, array):
    result = np.lib.format.open_memmap(path, "w+", array.dtype, array.shape)
    result[:] = array
    return result


def shifted_model(group, y):
    cases.grouped_model(group, y - fe.param("shift", 0.0))


Z = np.ones((2, 5))
# Each prepares on a model, and gives a call that reads the data again.
USES = {
    "kernel": lambda model: lambda: model.log_density(Z),
    "reference": lambda model: lambda: reference.log_density(model, Z),
    "elbo": lambda model: lambda: fe.elbo(model, cases.make_standard_normal(model), draws=8),
    "log likelihood": lambda model: lambda: model.log_likelihood(model.constrain(Z)),
    "new guide": lambda model: lambda: estimate_guide_elbo(model),
    "compiled guide": lambda model: functools.partial(
        fe.elbo, model, fe.Guide(cases.grouped_guide), draws=16
    ),
    "weighted guide": lambda model: functools.partial(
        fe.iw_elbo_and_grad, model, fe.Guide(cases.grouped_guide), k=2, draws=16
    ),
    "pickle": lambda model: lambda: pickle.dumps(model),
}
CHANGES = {
    "changed": lambda array: array.__setitem__(7, 2**40),
    "truncated": lambda array: os.truncate(array.filename, 0),
    "closed": lambda array: array._mmap.close(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("use", USES)
def test_a_memory_map_that_changes_is_an_error(tmp_path, use, change):
    group, y = cases.make_data()
    array = write_memory_map(tmp_path / "y.npy", y)
    call = USES[use](fe.Model(cases.grouped_model, group, array))
    call()
    CHANGES[change](array)
    with pytest.raises(fe.ModelError, match=rf"y\.npy' was {change} after the model was built"):
        call()


@pytest.mark.parametrize("options", [{}, {"batch_size": 10}])
def test_a_map_that_is_truncated_during_a_fit_stops_it(tmp_path, options):
    group, y = cases.make_data()
    model = fe.Model(cases.grouped_model, group, write_memory_map(tmp_path / "y.npy", y))
    with pytest.raises(fe.ModelError, match="was truncated"):
        fe.fit(model, seed=0, callback=lambda progress: os.truncate(tmp_path / "y.npy", 0), **options)


def test_one_number_that_another_writer_changes_in_a_large_file_is_noticed(tmp_path):
    group, y = cases.make_data(rows=100_000)
    write_memory_map(tmp_path / "y.npy", y)
    model = fe.Model(cases.grouped_model, group, np.load(tmp_path / "y.npy", mmap_mode="r"))
    with open(tmp_path / "y.npy", "r+b") as file:
        file.seek(-8, os.SEEK_END)  # a row outside the sample
        file.write(bytes(8))
    with pytest.raises(fe.ModelError, match="was changed"):
        model.log_density(Z)


def test_a_change_is_noticed_in_a_file_with_no_name():
    group, y = cases.make_data()
    with tempfile.TemporaryFile() as file:
        indices = np.memmap(file, group.dtype, "w+", shape=group.shape)
    indices[:] = group
    model = fe.Model(cases.grouped_model, indices, y)
    indices[-1] = 2**40
    with pytest.raises(fe.ModelError, match="the memory map was changed"):
        model.log_density(Z)


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_to_a_memory_map_detects_changes_and_a_new_model_reads_them(tmp_path, route):
    group, y = cases.make_data()
    array = write_memory_map(tmp_path / "y.npy", y + 1)
    old = ROUTES[route](group, array)
    old.log_density(Z)
    array[:] = y
    with pytest.raises(fe.ModelError, match="was changed"):
        estimate_guide_elbo(old)
    np.testing.assert_allclose(ROUTES[route](group, array).log_density(Z), cases.make_model().log_density(Z))


def test_a_map_outlives_its_files_name_and_a_pickle_outlives_the_file(tmp_path):
    group, y = cases.make_data()
    model = fe.Model(cases.grouped_model, group, write_memory_map(tmp_path / "y.npy", y))
    write_memory_map(tmp_path / "new.npy", y + 1)
    os.replace(tmp_path / "new.npy", tmp_path / "y.npy")
    pickled = pickle.dumps(model)
    os.remove(tmp_path / "y.npy")
    for each in model, pickle.loads(pickled):
        np.testing.assert_allclose(each.log_density(Z), cases.make_model().log_density(Z))


def test_a_copy_on_write_map_is_copied(tmp_path):
    group, y = cases.make_data()
    write_memory_map(tmp_path / "y.npy", y)
    model = fe.Model(cases.grouped_model, group, private := np.load(tmp_path / "y.npy", mmap_mode="c"))
    private[:] = 0
    assert estimate_guide_elbo(model) == estimate_guide_elbo(cases.make_model())


def test_a_dask_array_that_is_assigned_to_keeps_its_old_values():
    group, y = cases.make_data()
    model = fe.Model(cases.grouped_model, group, lazy := pytest.importorskip("dask.array").from_array(y))
    lazy[:] = 0
    np.testing.assert_allclose(model.log_density(Z), cases.make_model().log_density(Z))


class Settings:
    y = None


def read_class_attribute():
    shifted_model(cases.make_data()[0], Settings.y)


def read_module_attribute():
    shifted_model(cases.make_data()[0], cases.outcome)


def read_file(path):
    shifted_model(cases.make_data()[0], np.load(path))


def read_inside_scan():
    level = fe.sample("level", fe.distributions.Normal(fe.param("shift", 0.0), 1))
    last, _ = fe.scan(lambda x, _: (np.tanh(x * Settings.y).sum(), None), level, length=3)
    fe.factor("y", last)


@pytest.mark.parametrize("route", [read_class_attribute, read_module_attribute, read_file, read_inside_scan])
@pytest.mark.parametrize("change", [lambda y: y[::-1], lambda y: y + 1e-4 * (np.arange(30) == 7)])
def test_data_that_no_snapshot_covers_cannot_change_unnoticed(route, change, tmp_path, monkeypatch):
    path = tmp_path / "y.npy"

    def set_data(y):
        monkeypatch.setattr(Settings, "y", y)
        monkeypatch.setattr(cases, "outcome", y, raising=False)
        np.save(path, y)

    set_data(y := cases.make_data()[1])
    model = fe.Model(route, *[path] * (route is read_file))
    pickled = pickle.dumps(model)
    set_data(y * (1 + 1e-13))  # as another processor might round
    assert pickle.loads(pickled).with_params({"shift": 1.0}).dim == model.dim
    set_data(change(y))
    uses = [estimate_guide_elbo, pickle.dumps, fe.fit, lambda model: model.with_params({"shift": 1.0})]
    for use in [*uses, lambda _: pickle.loads(pickled)]:
        with pytest.raises(fe.ModelError, match=r"site 'y' has other data.*as arguments"):
            use(model)


def test_a_random_generator_may_give_first_values_of_params_but_not_data():
    rng, (group, y) = np.random.default_rng(0), cases.make_data()
    with pytest.raises(fe.ModelError, match="site 'y' has other data"):
        estimate_guide_elbo(fe.Model(lambda: cases.grouped_model(group, y + rng.normal(size=30))))
    model = fe.Model(lambda: cases.grouped_model(group, y + fe.param("shift", rng.normal())))
    assert model.with_params({"shift": 0.0}).log_density(Z[0]) == pytest.approx(
        cases.make_model().log_density(Z[0])
    )


def test_a_setting_that_changes_the_computation_is_noticed(monkeypatch):
    monkeypatch.setattr(Settings, "y", "tanh")
    model = fe.from_log_density(lambda z: getattr(np, Settings.y)(z).sum(), 2)
    monkeypatch.setattr(Settings, "y", "sin")
    with pytest.raises(fe.ModelError, match="site 'log_density'"):
        copy.copy(model)

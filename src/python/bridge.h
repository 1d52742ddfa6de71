// What the two directions share: Python calling the engine, and a command calling Python.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <memory>
#include <string>
#include <utility>

#include <torch/csrc/utils/pybind.h>

#include "src/engine/hook_driver.h"

namespace sluice::python {

namespace py = pybind11;

// A HookDriver, as Python's hooks hold it.
struct Driver {
  std::function<engine::HookDriver&()> get;  // it keeps a sharded module alive
  MemoryConfig memory;
};

// Runs `work` with the interpreter's lock. Python's InputError comes out as Sluice's.
template <class Work>
auto in_python(const Work& work) {
  const py::gil_scoped_acquire lock;
  try {
    return work();
  } catch (const py::error_already_set& error) {
    if (!error.matches(py::module_::import("sluice._engine").attr("InputError"))) throw;
    throw InputError(py::str(error.value()).cast<std::string>());
  }
}

// Lets commands open transformers' models, with python/sluice/_language.
void offer_transformers_models();

}  // namespace sluice::python

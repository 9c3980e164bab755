"""What PyInstaller cannot learn from the imports."""

from PyInstaller.utils.hooks import collect_data_files, collect_submodules

datas = collect_data_files("runtime_shim.compiler.shaders", includes=["spirv/*"])
hiddenimports = [
    *collect_submodules("runtime_shim.compiler.operators"),
    "runtime_shim.generation.template_worker",
    "vulkan",
    "_cffi_backend",
]
# Only a model with CPU operators or other backends needs these. Its app imports them itself.
excludedimports = ["torch", "torchao", "executorch"]

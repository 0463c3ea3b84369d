"""The compiled parts. Everything else about the package is in pyproject.toml."""

import compileall
from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

# Reductions must wrap on overflow, and round alike on every CPU.
FLAGS = ["-O3", "-g1", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-plt"]
FLAGS += ["-Wno-sign-compare", "-Wno-array-bounds"]  # both fire on code that Cython generates


def extension(name, depends=(), flags=("-fvisibility=hidden",), **linking):
    return Extension(
        f"pyrte._{name}",
        [f"ext/{name}.pyx"],
        depends=sorted(depends),
        include_dirs=["ext"],
        define_macros=[("_GNU_SOURCE", "1"), ("CYTHON_CLINE_IN_TRACEBACK", "0")],
        extra_compile_args=[*FLAGS, *flags],
        **linking,
    )


def preloaded(name, *linker_flags):
    """A plain shared library, for programs that may have no interpreter and no sanitizer's runtime.

    The linker drops all that the exported functions do not use, and fails if a reference to Python is left.
    """
    exports = f"ext/{name}.map"
    linker = ",".join(["-Wl", f"--version-script={exports}", "--gc-sections", "--no-undefined", *linker_flags])
    flags = ["-ffunction-sections", "-fdata-sections", "-fvisibility=default", "-fno-sanitize=all", "-fno-lto"]
    return extension(name, [exports], flags, libraries=["dl"], extra_link_args=[linker, "-fno-sanitize=all"])


EXTENSIONS = [
    extension("cpuset"),
    extension("linux"),
    extension("fileio", glob("ext/fileio/*.pxi")),
    extension("engine", glob("ext/*.h") + glob("ext/engine/**/*.pxi", recursive=True)),
    extension("ofi", glob("ext/ofi/*.pxi")),
    extension("library_watch"),
    preloaded("open_mpi_hook", "-init=at_load"),
    preloaded("accept_guard"),
]


class BuildWithExtras(build_py):
    def run(self):
        super().run()
        if self.editable_mode:  # only what is in this folder goes into an editable wheel
            site = self.get_finalized_command("install").install_lib
        else:
            site = self.build_lib
            self.copy_file("slurm/task_prolog.sh", f"{site}/pyrte/task_prolog.sh")
        self.copy_file("pyrte/compat/site/pyrte.pth", f"{site}/pyrte.pth")


class BuildWithBytecode(build_ext):
    def finalize_options(self):
        super().finalize_options()
        for module in self.extensions:
            module.optional = module.name == "pyrte._ofi"  # built only where libfabric's headers are

    def run(self):
        super().run()
        if self.inplace:  # pip does this for a wheel; without it, every start of a job could compile the package
            compileall.compile_dir("pyrte", quiet=1)


setup(
    cmdclass={"build_py": BuildWithExtras, "build_ext": BuildWithBytecode},
    ext_modules=cythonize(
        EXTENSIONS,
        build_dir="build",
        include_path=["ext"],
        compiler_directives={
            "language_level": 3,
            "binding": False,
            "embedsignature": True,
            "auto_pickle": False,
            "autotestdict": False,
        },
    ),
)

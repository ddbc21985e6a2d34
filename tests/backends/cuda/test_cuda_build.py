"""What can be checked of the CUDA backend without a GPU."""

import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from dry_cuda import DryStream, dry_backend, dry_run, nothing
from support import ROOT, output_of, package_with_dtypes, python

import xnpy
from xnpy import conformance
from xnpy.backends.cuda import CudaBackend, CudaKernel, arguments, compiler, cublas_lt, declarations, im2col
from xnpy.backends.cuda.generated import program_templates
from xnpy.backends.cuda.launch import templates
from xnpy.backends.cuda.sources import sources
from xnpy.plugin import ConvTranspose, Layout

WITHOUT_THE_EXTRA = "import sys; sys.modules['cuda'] = None\n"


def parameter_bytes(cubin):
    """For each kernel, the size of its parameters: attribute 0x19 of its .nv.info section in the ELF file."""
    (table,), (count, names) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<HH", cubin, 0x3C)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + 64 * i) for i in range(count)]
    sizes = {}
    for name, position, size in sections:
        start, end = sections[names][1] + name, position + size
        title = cubin[start : cubin.index(b"\0", start)].decode()
        while title.startswith(".nv.info.") and position < end:
            form, attribute, value = struct.unpack_from("<BBH", cubin, position)
            if attribute == 0x19:
                sizes[title.removeprefix(".nv.info.")] = value
            position += 4 + value * (form == 4)
    return sizes


SLOT_CODES = """
template <typename T> constexpr char code_of = 'S';
template <typename T> constexpr char code_of<T*> = 'q';
template <> constexpr char code_of<int64> = 'q';
template <> constexpr char code_of<uint64> = 'Q';
template <> constexpr char code_of<float64> = 'd';
template <typename T> T copy_of(T);
template <char... CODE> struct Codes {};
template <typename... P> Codes<code_of<P>...> codes_of(void (*)(P...));
"""


def slot_paths(file, struct_name):
    """The member that Python puts in each slot of a struct, such as "axis[1].extent"."""
    for member in declarations.members(file, struct_name):
        for path in [f"{member.name}[{i}]" for i in range(member.length)] if member.length else [member.name]:
            inner = slot_paths(file, member.type) if member.type[0].isupper() else None
            yield from [f"{path}.{each}" for each in inner] if inner else [path]


def layout_assertions(template):
    """C++ that compiles only if each parameter and member has the type and the place that Python gives it."""
    for instance, name in template.instances.items():
        codes = arguments.parameter_codes(template.file, template.name, instance)
        listed = ", ".join(repr(each if len(each) == 1 else "S") for each in codes)
        yield f"static_assert(is_same<decltype(codes_of(&{name})), Codes<{listed}>>);"
    if len(codes[-1]) > 1:
        last = declarations.signature(template.file, template.name).parameters[-1].type
        yield from member_assertions(template.file, last, codes[-1])


def member_assertions(file, struct_name, codes):
    for slot, (path, code) in enumerate(zip(slot_paths(file, struct_name), codes, strict=True)):
        yield f"static_assert(__builtin_offsetof({struct_name}, {path}) == {8 * slot});"
        yield f"static_assert(code_of<decltype(copy_of({struct_name}{{}}.{path}))> == '{code}');"


def generated_kernels(monkeypatch):
    """Those that the conformance cases reach."""
    stream, kernels = DryStream(), {}
    stream.launch = lambda function, *_: kernels.setdefault(function.kernel)
    monkeypatch.setattr(cublas_lt, "product_for", nothing)
    backend = dry_backend(stream)
    for op in ("run_program", "fused_product", "assemble"):
        for case in conformance.select_cases(f"{op}/"):
            dry_run(backend, case)
    return [kernel for kernel in kernels if kernel.source]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_compiles_and_takes_the_arguments_that_python_packs(nvrtc, architecture, monkeypatch):
    def build(template):
        file, instances = template.file, template.instances
        source = sources()[file] + "\n".join([SLOT_CODES, *layout_assertions(template)]).encode()
        compiled = compiler.compile_instances(file, list(instances.values()), architecture, source)
        sizes = parameter_bytes(compiled.cubin)
        packed = [struct.calcsize("".join(arguments.parameter_codes(file, template.name, each))) for each in instances]
        # Tensor maps are aligned to 64 bytes, so their struct may have padding before and after it.
        most_padding = 2 * 56 * (b"__grid_constant__" in source)
        padding = [sizes[symbol] - size for symbol, size in zip(compiled.symbols, packed, strict=True)]
        assert min(padding) >= 0 and max(padding) <= most_padding, template.name

    # Without the optimiser, its instances' shared arrays would add up to more than a block may have.
    build(sampling := next(each for each in templates if each.name == "draw_tokens"))
    if compiler.nvrtc_version() >= (12, 9):
        # Optimising is most of the time. `.ci/install-matrix` and `.ci/gpu` build every kernel with it.
        options = [*compiler._options(architecture), "--Ofast-compile=mid"]
        monkeypatch.setattr(compiler, "_options", lambda _: options)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, (each for each in templates if each is not sampling)))
    files = {template.file for template in (*templates, *program_templates)}
    assert files == {name for name in sources() if name.endswith(".cu")}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_100", "sm_120"])
def test_generated_kernels_compile_and_take_the_arguments_that_python_packs(nvrtc, architecture, monkeypatch):
    """One kernel for each template and one for each program, as there are hundreds of pairs."""
    chosen = {}
    for kernel in generated_kernels(monkeypatch):
        template = next(each for each in program_templates if kernel.instance.startswith(f"{each.name}<"))
        chosen.setdefault(template, (template, kernel))
        if architecture == "sm_75":
            chosen.setdefault(kernel.source.removeprefix(sources()[kernel.file]), (template, kernel))
    assert set(program_templates) <= chosen.keys()
    if compiler.nvrtc_version() >= (12, 9):
        options = [*compiler._options(architecture), "--Ofast-compile=mid"]
        monkeypatch.setattr(compiler, "_options", lambda _: options)

    def build(template, kernel):
        (only,) = declarations.signature(template.file, template.name).parameters
        codes = arguments.slot_codes(template.file, only)
        source = kernel.source + "\n".join([SLOT_CODES, *member_assertions(template.file, only.type, codes)]).encode()
        compiled = compiler.compile_instances(kernel.file, [kernel.instance], architecture, source)
        assert parameter_bytes(compiled.cubin)[compiled.symbols[0]] == struct.calcsize(codes) <= arguments.MOST_BYTES

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda pair: build(*pair), dict.fromkeys(chosen.values())))


def test_bulk_copies_need_no_help_from_the_driver_on_cards_without_multicast(nvrtc):
    """A copy to a cluster's shared memory would, and that costs gigabytes."""
    compiled = compiler.compile_instances("quantized_token.cu", ["token_product<Format::q8_0, 16>"], "sm_120")
    assert b"__cuda_syscall" not in compiled.cubin


def test_a_compile_error_carries_the_log(nvrtc):
    with pytest.raises(xnpy.DriverError, match=r"(?s)norms\.cu did not compile.*no_such_kernel"):
        compiler.compile_instances("norms.cu", ["no_such_kernel<float32>"], "sm_90")


@pytest.mark.parametrize(
    ("file", "instance"),
    [
        ("elementwise.cu", "dense<Op::unheard_of, float32, float32>"),
        ("elementwise.cu", "strided<Op::unheard_of, bool, float32>"),
        ("quantized.cu", "dequantize<Format::unheard_of, float32>"),
    ],
)
def test_an_unknown_function_or_format_does_not_compile(nvrtc, file, instance):
    with pytest.raises(xnpy.DriverError, match='has no member "unheard_of"'):
        compiler.compile_instances(file, [instance], "sm_90")


def test_kernels_are_cached_on_disk_for_each_architecture(nvrtc, tmp_path):
    code = """
        import logging, sys
        from xnpy.backends.cuda import compiler
        logging.basicConfig(level=logging.INFO, stream=sys.stdout)
        compiler.cached(compiler.Kernel("resampling.cu", "upsample<uint8>"), "{}")
    """
    compiled = [
        "compiled" in output_of(code.format(name), XNPY_CACHE_DIR=tmp_path) for name in ("sm_90", "sm_90", "sm_80")
    ]
    assert compiled == [True, False, True]


def test_a_kernel_is_compiled_from_the_text_that_its_key_was_made_from(nvrtc, tmp_path):
    code = """
        import pathlib, xnpy
        from xnpy.backends.cuda import compiler
        compiler.cached(compiler.Kernel("resampling.cu", "upsample<uint8>"), "sm_90")
        for file in pathlib.Path(xnpy.__file__).parent.glob("kernels/cuda/*.cu*"):
            file.write_text("#error changed")
        compiler.cached(compiler.Kernel("resampling.cu", "upsample<uint16>"), "sm_90")
    """
    assert output_of(code, path=[package_with_dtypes(tmp_path)], XNPY_CACHE_DIR=tmp_path / "cache") == ""


def test_without_the_extra_the_cpu_works_and_cuda_says_what_to_install():
    code = "import xnpy.backends.cuda as c, xnpy; print(c.CudaBackend.is_available(), xnpy.backend('auto').name)"
    assert output_of(WITHOUT_THE_EXTRA + code) == "False cpu"
    done = python("-c", WITHOUT_THE_EXTRA + "import xnpy; xnpy.backend('cuda')")
    assert "BackendUnavailableError: cuda needs NVIDIA's Python packages" in done.stderr and '".[cuda]"' in done.stderr


def test_without_a_gpu_the_command_line_says_why():
    done = python("-m", "xnpy", "conformance", "cuda", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2 and done.stderr.startswith("xnpy: cuda ") and "driver" in done.stderr
    listing = python("-m", "xnpy", "info", CUDA_VISIBLE_DEVICES="")
    assert listing.returncode == 0 and "not available: cuda " in listing.stdout and " available: " in listing.stdout


def test_an_unknown_architecture_is_a_wrong_call(nvrtc):
    done = python("-m", "xnpy", "compile", "sm_10")
    assert done.returncode == 2 and "sm_80" in done.stderr


def test_the_precision_switches_are_off_by_default():
    assert [getattr(CudaBackend, f"reduced_precision_{name}") for name in ("f32", "f16", "bf16")] == [False] * 3


@pytest.mark.parametrize(
    ("x", "weight", "stride", "overlaps"),
    [
        ((384, 128, 28, 28), (128, 64, 4, 4), 2, (2, 2)),
        ((4096, 100, 1, 1), (100, 512, 4, 4), 1, (1, 1)),
        ((64, 8, 64, 64), (8, 512, 16, 16), 1, (1, 1)),
    ],
)
def test_a_transposed_convolution_is_unfolded_only_where_the_margins_are_small(x, weight, stride, overlaps):
    assert im2col._overlaps(ConvTranspose(Layout(x), Layout(weight), stride=stride), xnpy.bfloat16) == overlaps


def test_a_hosts_kernel_compiles_or_fails_with_the_log(nvrtc, tmp_path):
    code = "import custom_kernel, xnpy; custom_kernel.kernel(xnpy.bfloat16).compile('sm_80')"
    assert (
        output_of(code, cwd=ROOT / "examples", XNPY_CACHE_DIR=tmp_path) == ""
        and len(list(tmp_path.glob("cuda/*"))) == 1
    )
    with pytest.raises(xnpy.DriverError, match=r'kernel\.cu\(1\): error: identifier "oops" is undefined'):
        CudaKernel("__global__ void f() { oops; }", "f", []).compile("sm_90")
    with pytest.raises(TypeError, match="a parameter"):
        CudaKernel("", "f", [xnpy.float16])


def inside(function):
    return function.partition("{\n")[2].partition("\n}\n")[0]


def test_every_kernel_waits_for_the_one_before_it():
    bodies = [body for text in sources().values() for body in text.decode().split("__global__")[1:]]
    assert len(bodies) > 25
    matvec = inside(sources()["matvec.cuh"].decode().partition("multiply_vector(")[2])
    for body in bodies:
        start = inside(body).replace("multiply_vector<", matvec).partition("wait_for_previous();")
        assert start[0].startswith("    follow_previous();") or (start[1] and "load" not in start[0]), body[:100]
        # A kernel that may skip its first wait has a second.
        assert "is_settled" not in start[0] or "  wait_for_previous();" in start[2], body[:100]

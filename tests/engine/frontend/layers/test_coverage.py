"""Each primitive that ordinary code can reach, on any device, has a rule or a listed reason."""

import inspect
import re
import types

from mindspore import Tensor, mint, nn, ops
from mindspore.common._register_for_tensor import tensor_operator_registry
from mindspore.ops import auto_generate, tensor_method

from boat_ms._engine.frontend import sandbox
from boat_ms._engine.frontend.lowering import LOWERINGS

#: Patterns of names, by the reason.
REASONS = {
    "only a backward pass or an optimizer runs it": r"\w*(Grad|Backward)\w* AdamW SilentCheckV\d",
    "it computes shapes and types, or is no operation": r"""
        CompileOp DType Depend Free GetData [GS]etitemTensorIndexInfo IsConstant IsParameter Partial
        Primitive PrimitiveWithInfer ProxyOp Rank SameTypeShape Scalar(Cast|Log) Shape Size TileSize
        TopTypeof shape_mul""",
    "the tracer sees the subscript that it is a part of": r"""
        CopyWithSlice InnerInplaceIndexPut InnerNonZero SelectView TensorCopySlices""",
    "it gives a constant": "Eps Eye ListToTensor Ones ScalarToTensor TupleToTensor Zeros",
    "its result is read on the host": r"""
        InnerUnique NonZero Range TensorTo(List|Scalar|Tuple)
        Unique(Consecutive|Dim|WithPad)?""",
    "it gives integers, so the stock kernel serves": r"""
        Gcd Histogram Invert Lcm (Left|Right)Shift SearchSorted""",
    "it is rare in a model, so it takes the path of unknown operations": r"""
        AsStrided BesselI0 ChannelShuffle ClipByNorm Col2Im ConvTbc CrossEntropyLoss Cummin
        CumulativeLogsumexp FastGelu
        DenseToCSRSparseMatrix DepthwiseConv2dNative Digamma Erfinv Expand ExtractImagePatches
        FillDiagonal Fills Fm(ax|in) FractionalMaxPool\w* Ger Heaviside HistcExt Igammac?
        Index(Add|Put)
        Lgamma LpNormV2 Matrix(Set)?Diag\w* MaxUnpool[23]D MultilabelMarginLoss Mvlgamma
        MultiScaleDeformableAttn NextAfter NpuGelu Padding Renorm SparseGatherV2
        TensorScatter(Div|Max|Min|Mul) UnsortedSegment(Max|Min|Prod) ViewDtype Xdivy""",
    "it is a factorization, and takes that path too": r"""
        Eig Geqrf (Linalg)?Qr (Log)?MatrixDeterminant Lstsq LuSolve Matrix(Inverse|Power)
        Or[gm]qr Svd""",
    "complex numbers are refused": "Angle Complex(Abs)? Conj (Imag|Real)(View)? Polar",
    "it draws numbers that cannot be replayed, so it is refused": r"""
        Cauchy Dropout(Do|Gen)MaskExt Gamma LogNormalReverse RandomCategorical
        UniformCandidateSampler""",
    "it writes to a Parameter, a cache or an accumulator": r"""
        Inplace(GroupedMatmulAdd|MatmulAdd|UpdateV2) KVCacheScatterUpdate ReshapeAndCache
        ScatterNdUpdate""",
    "it communicates with other workers": r"""
        \w*Comm\w* All(Gather|Reduce)\w* BatchNorm(Elemt|Stats|GatherStatsWithCounts)
        CreateSymmetricMemory Matmul(AllReduceAddRmsNorm|ReduceScatter) RingAttentionUpdate
        SyncBatchNorm""",
    "it serves inference, quantized weights, or sparse experts and attention on Ascend": r"""
        \w*(Quant|Moe)\w* ApplyRotaryPosEmb FFNExt FusedInferAttentionScore Gmm(V2)?
        GroupedMatmul\w*
        (Incre|Prompt|Sparse)FlashAttention LightningIndexer Mla Nsa\w* PagedAttention
        SpeedFusionAttention""",
    "it belongs to the THOR optimizer's layers": "CholeskyTrsm DetTriangle ThorIm2Col",
}


def names_in(code):
    inner = (names_in(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return set(code.co_names).union(*inner)


def mentioned(function):
    """What a function's code names: globals, members of modules, and Tensor's operators."""
    names, code = names_in(function.__code__), function.__code__
    found = [function.__globals__.get(name) for name in names]
    found += [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    for module in found:  # grows as it is read
        if isinstance(module, types.ModuleType) and module.__name__.startswith("mindspore"):
            members = (vars(module).get(name) for name in names)
            found += [x for x in members if not any(x is seen for seen in found)]
    if "tensor_operator_registry" in names:
        found += [vars(tensor_operator_registry).get(c) for c in code.co_consts if type(c) is str]
    return found


def reached():
    """Both sides of every branch count, so this covers all devices."""
    modules = nn.layer, nn.loss, mint, mint.nn, mint.nn.functional, mint.linalg, tensor_method
    waiting = [Tensor, *(x for module in modules for x in vars(module).values())]
    # C++ chooses among these for Tensor methods and overloaded functions, out of sight.
    found = {
        name
        for name, kind in vars(auto_generate).items()
        if isinstance(kind, type) and "pyboost_" in " ".join(names_in_call(kind))
    }
    seen = set()
    while waiting:
        item = waiting.pop()
        item = type(item) if isinstance(item, ops.Primitive) else item
        item = item.fget if isinstance(item, property) else item
        if not isinstance(item, type | types.FunctionType) or item in seen or item is nn.Cell:
            continue
        seen.add(item)
        if not getattr(item, "__module__", "").startswith("mindspore"):
            continue
        if isinstance(item, types.FunctionType):
            waiting += mentioned(item)
        elif issubclass(item, ops.Primitive):
            found.add(item.__name__)
        elif item is Tensor or issubclass(item, nn.Cell):
            waiting += [*vars(item).values(), *item.__bases__]
    return found


def names_in_call(kind):
    call = vars(kind).get("__call__")
    return call.__code__.co_names if inspect.isfunction(call) else ()


def test_every_reachable_primitive_has_a_rule_or_a_reason():
    owners = (getattr(owner, "__name__", "") for owner, _ in sandbox._SUBSTITUTES)
    ruled = {*LOWERINGS, *(re.sub("^_Pyboost(.*)Prim$", r"\1", name) for name in owners)}
    names = reached()
    assert {"Conv2D", "DynamicRNN", "CudnnGRU", "ArgMaxExt", "InplaceAddExt", "TopK"} <= names
    excused = re.compile("|".join(" ".join(REASONS.values()).split()))
    assert sorted(name for name in names - ruled if not excused.fullmatch(name)) == []

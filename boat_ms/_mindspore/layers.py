"""The private places in MindSpore's layers where a substitute goes in."""

from mindspore.nn.layer import rnns
from mindspore.ops.auto_generate import gen_ops_prim, pyboost_inner_prim
from mindspore.ops.function import nn_func
from mindspore.ops.operations import _csr_ops, nn_ops, random_ops

#: The module of ``ops.cross_entropy`` and ``ops.nll_loss``. They look these two helpers up in it
#: at every call, so a substitute is found however the user imported them.
LOSSES = nn_func
LOG_SOFTMAX_HELPER, NLL_HELPER = "_innner_log_softmax", "_nll_loss"
MINT_NLL_HELPER = "_cross_entropy_for_class_indices"

#: One direction of one layer of ``nn.LSTM``, ``nn.GRU`` or ``nn.RNN``, and its mode.
RECURRENT = {
    rnns._DynamicLSTMCPUGPU: "LSTM",
    rnns._DynamicLSTMAscend: "LSTM",
    rnns._DynamicGRUCPUGPU: "GRU",
    rnns._DynamicGRUAscend: "GRU",
    rnns._DynamicRNNTanh: "RNN_TANH",
    rnns._DynamicRNNRelu: "RNN_RELU",
}

InstanceNorm, Pad = nn_ops.InstanceNorm, nn_ops.PadV3
CSRMM, CSRMV = _csr_ops.CSRMM, _csr_ops.CSRMV
RandomShuffle = random_ops.RandomShuffle

# The functions of `ops` and `mint` call these, with the options as arguments.
BinaryCrossEntropyFunction = pyboost_inner_prim._PyboostBinaryCrossEntropyPrim
BCEWithLogitsFunction = pyboost_inner_prim._PyboostBCEWithLogitsLossPrim
SoftMarginFunction = pyboost_inner_prim._PyboostSoftMarginLossPrim
NLLFunction = pyboost_inner_prim._PyboostNLLLossPrim

BinaryCrossEntropy, BCEWithLogits = gen_ops_prim.BinaryCrossEntropy, gen_ops_prim.BCEWithLogitsLoss
TripletMarginLoss = nn_ops.TripletMarginLoss
SplitView, SelectView = gen_ops_prim.SplitTensorView, gen_ops_prim.SelectExtView
UnstackView = gen_ops_prim.UnstackExtView
SplitSizesView, ChunkView = gen_ops_prim.SplitWithSizeView, gen_ops_prim.ChunkView

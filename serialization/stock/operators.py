"""The names that ExecuTorch's C++ runtime registers."""

from serialization.vk.operator_names import overloads

REVISION = "cff6f4dd32"
"""The ExecuTorch commit (release 1.5.0) whose Vulkan backend these files describe."""


def _names(namespace: str, entries: str, separator: str, default: str) -> set[str]:
    return {f"{namespace}{separator}{base}.{kind}" for base, kind in overloads(entries, default)}


_ATEN = """
    _log_softmax _native_batch_norm_legit_no_training _softmax _to_copy _weight_int8pack_mm abs
    add:Tensor addmm amax amin arange:start_step argmax argmin avg_pool2d bitwise_and:Tensor
    bitwise_not bitwise_or:Tensor bmm cat clamp clone constant_pad_nd convolution cos
    div:Tensor,Tensor_mode embedding eq:Scalar,Tensor exp expand_copy flip full full_like gather
    ge:Scalar,Tensor gelu grid_sampler_2d gt:Scalar,Tensor hardshrink hardsigmoid hardswish
    hardtanh index:Tensor index_select le:Scalar,Tensor leaky_relu linear log10 logical_and
    logical_or lt:Scalar,Tensor max_pool2d max_pool2d_with_indices mean:dim minimum mm
    mul:Tensor native_group_norm native_layer_norm ne:Scalar neg ones ones_like permute
    permute_copy pixel_shuffle pow:Tensor_Scalar,Tensor_Tensor relu relu6 repeat
    repeat_interleave:self_int round rsqrt scalar_tensor select:int select_copy:int sigmoid sin
    slice:Tensor slice_copy:Tensor split_with_sizes_copy sqrt squeeze_copy:dims sub:Tensor
    sum:dim_IntList tan tanh unfold_copy unsqueeze_copy upsample_bilinear2d:vec
    upsample_nearest2d:vec var:dim view_copy where:self zeros zeros_like"""

_FUSED = """
    adamw_step apply_rotary_emb apply_rotary_emb_hf apply_rotary_emb_interleaved conv1d_dw
    conv1d_pw conv2d_gemm conv2d_q8csw conv2d_q8ta_q8csw conv2d_q8ta_q8csw_q8to
    conv2d_q8ta_q8csw_q8to_dw conv_with_clamp embedding_q4gsw fused_ce grid_priors linear_dW
    linear_dq8ca_q4gsw linear_q4gsw linear_q4gsw_backward linear_q8csw linear_q8ta_q8csw
    linear_qcs4w prepack q4gsw_linear q4gsw_requant q8ta_add q8ta_conv2d q8ta_conv2d_dw
    q8ta_conv2d_general q8ta_conv2d_im2col q8ta_conv2d_pw q8ta_conv2d_transposed q8ta_linear
    q8ta_linear_gemv q8ta_pixel_shuffle q8ta_relu rms_norm sdpa select_as_symint"""

_OTHER = """
    add conv_with_clamp.default dim_order_ops._to_dim_order_copy.default
    etvk.choose_qparams_per_row.default etvk.test_conv2d_q8ta_q8csw_q8to.default floordiv
    llama.custom_sdpa.default mul quantized_decomposed.dequantize_per_tensor.default
    quantized_decomposed.quantize_per_tensor.default sdpa_with_kv_cache.default sub sym_size.int
    testing.compute_attn_weight_with_kv_cache.default torchao.choose_qparams_affine.default
    update_cache.default"""

GPU_OPERATORS = frozenset(
    _names("aten", _ATEN, ".", "default")
    | _names("et_vk", _FUSED, ".", "default")
    | set(_OTHER.split())
)

_ATEN_KERNELS = """
    _adaptive_avg_pool2d _cdist_forward _conj_physical _fft_c2r _fft_r2c _log_softmax
    _native_batch_norm_legit:no_stats_out,out _native_batch_norm_legit_no_training
    _pdist_forward _softmax _to_copy _upsample_bilinear2d_aa abs acos acosh add:Scalar_out,out
    addmm alias_copy amax amin any:all_out,dims_out,out arange:out,start_out argmax argmin
    as_strided_copy asin asinh atan atan2 atanh avg_pool2d bitwise_and:Scalar_out,Tensor_out
    bitwise_left_shift:Tensor_Scalar_out,Tensor_out bitwise_not bitwise_or:Scalar_out,Tensor_out
    bitwise_right_shift:Tensor_Scalar_out,Tensor_out bitwise_xor:Scalar_out,Tensor_out bmm cat
    ceil clamp:Tensor_out,out clone constant_pad_nd convolution convolution_backward copy cos
    cosh cumsum detach_copy diagonal_copy div:Scalar_mode_out,Scalar_out,out,out_mode elu
    embedding empty eq:Scalar_out,Tensor_out erf exp expand_copy expm1
    fill:Scalar_out,Tensor_out flip floor floor_divide fmod:Scalar_out,Tensor_out full full_like
    gather ge:Scalar_out,Tensor_out gelu glu grid_sampler_2d gt:Scalar_out,Tensor_out hardtanh
    index:Tensor_out index_put index_select isinf isnan le:Scalar_out,Tensor_out leaky_relu
    lift_fresh_copy linear log log10 log1p log2 logical_and logical_not logical_or logical_xor
    logit lt:Scalar_out,Tensor_out masked_fill:Scalar_out masked_scatter masked_select
    max:dim_max,unary_out max_pool2d_with_indices max_pool2d_with_indices_backward:grad_input
    maximum mean:dtype_out,out min:dim_min,unary_out minimum mm mul:Scalar_out,out narrow_copy
    native_dropout native_group_norm native_layer_norm ne:Scalar_out,Tensor_out neg nonzero ones
    permute_copy pixel_shuffle pixel_unshuffle
    pow:Scalar_out,Tensor_Scalar_out,Tensor_Tensor_out prod:int_out,out rand randn reciprocal
    reflection_pad1d reflection_pad2d reflection_pad3d relu remainder:Scalar_out,Tensor_out
    repeat repeat_interleave:Tensor_out replication_pad1d replication_pad2d replication_pad3d
    roll round rsqrt rsub:Scalar_out scalar_tensor scatter:src_out,value_out scatter_add
    select_copy:int_out select_scatter sigmoid sign sin sinh slice_copy:Tensor_out slice_scatter
    split_copy:Tensor_out split_with_sizes_copy sqrt squeeze_copy:dim_out,dims_out stack
    sub:Scalar_out,out sum:IntList_out sym_size:int t_copy tan tanh topk:values
    transpose_copy:int_out tril trunc unbind_copy:int_out unfold_copy unsqueeze_copy
    upsample_bilinear2d:vec_out upsample_nearest2d:vec_out var:correction_out,out
    var_mean:correction_out view_as_real_copy view_copy where:self_out zeros"""

_PRIMITIVES = """
    add ceil eq et_copy_index:tensor et_view:default floordiv:Scalar,int ge gt le lt
    mod:Scalar,int mul neg round sub sym_float sym_int sym_ite sym_max sym_min sym_not truediv
    trunc"""

CPU_KERNELS = frozenset(
    _names("aten", _ATEN_KERNELS, "::", "out")
    | _names("executorch_prim", _PRIMITIVES, "::", "Scalar")
    | _names("dim_order_ops", "_clone_dim_order _empty_dim_order _to_dim_order_copy", "::", "out")
    | _names("et_copy", "_d2h_copy _h2d_copy", "::", "out")
    | _names("aten", "_local_scalar_dense copy_ index_put_ sym_numel", "::", "default")
)
"""The kernels that the executorch 1.5.1 wheel links. An app may link fewer, or its own too."""

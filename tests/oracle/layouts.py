"""The names and shapes of the tensors that each family publishes for a given config."""

Shapes = dict[str, tuple[int, ...]]
LAYER_LETTERS = {"mamba": "M", "attention": "*", "moe": "E", "mlp": "-"}
DRAFT_EXPERTS = 2  # Draft heads are only carried through, so a sample of their experts is enough.


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def numbered(prefix: str, parts: list[Shapes]) -> Shapes:
    return {name: shape for i, part in enumerate(parts) for name, shape in under(f"{prefix}.{i}", part).items()}


def weights(**modules: tuple[int, ...]) -> Shapes:
    return {f"{module}.weight": shape for module, shape in modules.items()}


def ungated(d: int, width: int) -> Shapes:
    return weights(up_proj=(width, d), down_proj=(d, width))


def gated(d: int, width: int) -> Shapes:
    return weights(gate_proj=(width, d)) | ungated(d, width)


def sigmoid_router(d: int, experts: int) -> Shapes:
    return {"gate.weight": (experts, d), "gate.e_score_correction_bias": (experts,)}


def head_width(c: dict) -> int:
    return c.get("head_dim", c["hidden_size"] // c["num_attention_heads"])


def attention(c: dict, output_gate: bool = False) -> Shapes:
    d, q, kv = c["hidden_size"], c["num_attention_heads"] * head_width(c), c["num_key_value_heads"] * head_width(c)
    return weights(q_proj=(2 * q if output_gate else q, d), k_proj=(kv, d), v_proj=(kv, d), o_proj=(d, q))


def pre_norm(c: dict) -> Shapes:
    return weights(input_layernorm=(c["hidden_size"],), post_attention_layernorm=(c["hidden_size"],))


def head(c: dict) -> Shapes:
    return {} if c["tie_word_embeddings"] else weights(lm_head=(c["vocab_size"], c["hidden_size"]))


def decoder(c: dict, layers: list[Shapes], prefix: str = "model") -> Shapes:
    ends = weights(embed_tokens=(c["vocab_size"], c["hidden_size"]), norm=(c["hidden_size"],))
    return under(prefix, ends | numbered("layers", layers)) | head(c)


def llama(c: dict) -> Shapes:
    d, width = c["hidden_size"], c["intermediate_size"]
    layer = pre_norm(c) | under("self_attn", attention(c))
    if count := c.get("num_local_experts"):
        experts = weights(input_linear=(count, 2 * width, d), output_linear=(count, d, width))
        layer |= under("block_sparse_moe", experts | {"router.layer.weight": (count, d)})
    else:
        layer |= under("mlp", gated(d, width))
    if c.get("attention_layer_scale"):
        layer["self_attn_layer_scale.scale"] = (d,)
    return decoder(c, [layer] * c["num_hidden_layers"])


def qwen_attention(c: dict) -> Shapes:
    norms = weights(q_norm=(c["head_dim"],), k_norm=(c["head_dim"],))
    return under("self_attn", attention(c, output_gate="linear_num_key_heads" in c) | norms)


def delta_net(c: dict) -> Shapes:
    d, heads = c["hidden_size"], c["linear_num_value_heads"]
    k, v = c["linear_num_key_heads"] * c["linear_key_head_dim"], heads * c["linear_value_head_dim"]
    if c["model_type"] == "qwen3_next":
        shapes = weights(in_proj_qkvz=(2 * k + 2 * v, d), in_proj_ba=(2 * heads, d))
    else:
        shapes = weights(in_proj_qkv=(2 * k + v, d), in_proj_z=(v, d), in_proj_b=(heads, d), in_proj_a=(heads, d))
    shapes |= weights(conv1d=(2 * k + v, 1, c["linear_conv_kernel_dim"]), norm=(c["linear_value_head_dim"],))
    return under("linear_attn", shapes | weights(out_proj=(d, v)) | {"A_log": (heads,), "dt_bias": (heads,)})


def qwen_mlp(c: dict, fused: bool = False, dense: bool = False) -> Shapes:
    d = c["hidden_size"]
    if dense or "num_experts" not in c:
        return under("mlp", gated(d, c["intermediate_size"]))
    count, width = c["num_experts"], c["moe_intermediate_size"]
    shapes, expert = weights(gate=(count, d)), gated(d, width)
    if bases := c.get("num_B"):
        for side in ("gate", "up"):
            shapes |= {f"B_{side}": (bases, width, d), f"W_{side}": (count, bases)}
            expert[f"{side}_proj.weight"] = (width, width)
    if fused:
        shapes |= under("experts", {"gate_up_proj": (count, 2 * width, d), "down_proj": (count, d, width)})
    else:
        shapes |= numbered("experts", [expert] * count)
    if shared := c.get("shared_expert_intermediate_size"):
        shapes |= under("shared_expert", gated(d, shared)) | weights(shared_expert_gate=(1, d))
    return under("mlp", shapes)


def qwen(c: dict, prefix: str = "model", fused: bool = False) -> Shapes:
    def is_linear(index: int) -> bool:
        if "layer_types" in c:
            return c["layer_types"][index] == "linear_attention"
        return (index + 1) % c.get("full_attention_interval", 1) != 0

    def layer(index: int) -> Shapes:
        shapes = pre_norm(c) | (delta_net(c) if is_linear(index) else qwen_attention(c))
        if c.get("value_residual") and index > 0:
            shapes["self_attn.value_residual_lambda"] = (2,)
        return shapes | qwen_mlp(c, fused, dense=index in c.get("mlp_only_layers", []))

    return decoder(c, [layer(i) for i in range(c["num_hidden_layers"])], prefix)


def qwen_vision(c: dict) -> Shapes:
    d, width, patch = c["hidden_size"], c["intermediate_size"], c["patch_size"]
    block = weights(norm1=(d,), norm2=(d,)) | under("attn", weights(qkv=(3 * d, d), proj=(d, d)))
    block |= under("mlp", weights(linear_fc1=(width, d), linear_fc2=(d, width)))
    merger = weights(norm=(d,), linear_fc1=(4 * d, 4 * d), linear_fc2=(c["out_hidden_size"], 4 * d))
    shapes = {"patch_embed.proj.weight": (d, 3, 2, patch, patch)} | under("merger", merger)
    shapes |= numbered("blocks", [block] * c["depth"])
    biases = {name.removesuffix("weight") + "bias": shape[:1] for name, shape in shapes.items()}
    return shapes | biases | weights(pos_embed=(c["num_position_embeddings"], d))


def qwen3_5(wrapper: dict) -> Shapes:
    c = wrapper["text_config"]
    d, sample = c["hidden_size"], c | {"num_experts": DRAFT_EXPERTS} if "num_experts" in c else c
    draft = weights(fc=(d, 2 * d), pre_fc_norm_embedding=(d,), pre_fc_norm_hidden=(d,), norm=(d,))
    draft |= under("layers.0", pre_norm(c) | qwen_attention(c) | qwen_mlp(sample))
    carried = under("mtp", draft) | under("model.visual", qwen_vision(wrapper["vision_config"]))
    return qwen(c, "model.language_model", fused=True) | carried


def mamba(c: dict) -> Shapes:
    d, heads = c["hidden_size"], c["mamba_num_heads"]
    inner = heads * c["mamba_head_dim"]
    conv = inner + 2 * c["n_groups"] * c["ssm_state_size"]
    shapes = weights(in_proj=(inner + conv + heads, d), conv1d=(conv, 1, c["conv_kernel"]))
    shapes |= weights(norm=(inner,), out_proj=(d, inner))
    return shapes | {"conv1d.bias": (conv,), "A_log": (heads,), "D": (heads,), "dt_bias": (heads,)}


def nemotron_moe(c: dict) -> Shapes:
    d, count, latent = c["hidden_size"], c["n_routed_experts"], c.get("moe_latent_size")
    shapes = sigmoid_router(d, count) | under("shared_experts", ungated(d, c["moe_shared_expert_intermediate_size"]))
    if latent:
        shapes |= weights(fc1_latent_proj=(latent, d), fc2_latent_proj=(d, latent))
    return shapes | numbered("experts", [ungated(latent or d, c["moe_intermediate_size"])] * count)


def nemotron(c: dict) -> Shapes:
    d = c["hidden_size"]
    mixers = {"M": mamba, "*": attention, "E": nemotron_moe, "-": lambda c: ungated(d, c["intermediate_size"])}

    def layers(c: dict, pattern: str) -> Shapes:
        return numbered("layers", [weights(norm=(d,)) | under("mixer", mixers[letter](c)) for letter in pattern])

    pattern = c.get("hybrid_override_pattern") or "".join(LAYER_LETTERS[name] for name in c["layers_block_type"])
    shapes = under("backbone", weights(embeddings=(c["vocab_size"], d), norm_f=(d,)) | layers(c, pattern)) | head(c)
    if c.get("num_nextn_predict_layers"):
        shapes |= under("mtp", layers(c | {"n_routed_experts": DRAFT_EXPERTS}, c["mtp_hybrid_override_pattern"]))
        shapes |= under("mtp.layers.0", weights(enorm=(d,), hnorm=(d,), eh_proj=(d, 2 * d)))
        shapes |= under("mtp.layers.1", weights(final_layernorm=(d,)))
    return shapes


def kda(c: dict) -> Shapes:
    d, linear = c["hidden_size"], c["linear_attn_config"]
    heads, size = linear["num_heads"], linear["head_dim"]
    width = heads * size
    shapes = weights(f_a_proj=(size, d), f_b_proj=(width, size), b_proj=(heads, d), o_norm=(size,), o_proj=(d, width))
    for x in "qkv":
        shapes |= {f"{x}_proj.weight": (width, d), f"{x}_conv1d.weight": (width, 1, linear["short_conv_kernel_size"])}
    shapes["dt_bias"] = (width,)
    if linear.get("use_full_rank_gate"):
        return shapes | weights(g_proj=(width, d)) | {"A_log": (size,)}
    return shapes | weights(g_a_proj=(size, d), g_b_proj=(width, size)) | {"A_log": (1, 1, heads, 1)}


def mla(c: dict) -> Shapes:
    d, heads, rank, q_rank = c["hidden_size"], c["num_attention_heads"], c["kv_lora_rank"], c["q_lora_rank"]
    own, shared, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
    shapes = weights(kv_a_proj_with_mqa=(rank + shared, d), kv_a_layernorm=(rank,))
    shapes |= weights(kv_b_proj=(heads * (own + value), rank), o_proj=(d, heads * value))
    if c.get("mla_use_output_gate"):
        shapes |= weights(g_proj=(heads * value, d))
    q = heads * (own + shared)
    if q_rank:
        return shapes | weights(q_a_proj=(q_rank, d), q_a_layernorm=(q_rank,), q_b_proj=(q, q_rank))
    return shapes | weights(q_proj=(q, d))


def kimi_moe(c: dict) -> Shapes:
    d, count, width = c["hidden_size"], c["num_experts"], c["moe_intermediate_size"]
    shapes = sigmoid_router(d, count) | under("shared_experts", gated(d, width * c["num_shared_experts"]))
    if latent := c.get("routed_expert_hidden_size"):
        shapes |= weights(routed_expert_down_proj=(latent, d), routed_expert_up_proj=(d, latent))
        shapes |= weights(routed_expert_norm=(latent,))
    inner = latent or d
    return shapes | numbered("experts", [weights(w1=(width, inner), w2=(inner, width), w3=(width, inner))] * count)


def kimi(c: dict) -> Shapes:
    d = c["hidden_size"]

    def residual_mix(name: str) -> Shapes:
        return (
            {f"{name}_res_norm.weight": (d,), f"{name}_res_proj.weight": (1, d)} if "attn_res_block_size" in c else {}
        )

    def layer(index: int) -> Shapes:
        mixer = kda if index + 1 in c["linear_attn_config"]["kda_layers"] else mla
        shapes = pre_norm(c) | under("self_attn", mixer(c)) | residual_mix("self_attention") | residual_mix("mlp")
        if index < c["first_k_dense_replace"]:
            return shapes | under("mlp", gated(d, c["intermediate_size"]))
        return shapes | under("block_sparse_moe", kimi_moe(c))

    return decoder(c, [layer(i) for i in range(c["num_hidden_layers"])]) | residual_mix("model.output_attn")


def kimi_k3(wrapper: dict) -> Shapes:
    """Experts are listed unpacked, and the vision tensors are a sample."""
    c, patch = wrapper["text_config"], wrapper["vision_config"]["patch_size"]
    vision = under("patch_embed", weights(proj=(32, 3, patch, patch), pos_emb=(2, 2, 32)))
    vision |= under("encoder.blocks.0", weights(norm0=(32,), wqkv=(36, 32), wo=(32, 12)))
    projector = {"proj.2.weight": (c["hidden_size"], 32), "post_norm.weight": (c["hidden_size"],)}
    return under("language_model", kimi(c)) | under("vision_tower", vision) | under("mm_projector", projector)


# By the top-level model_type.
LAYOUTS = {
    "llama": llama,
    "granitemoe": llama,
    "qwen3": qwen,
    "qwen3_moe": qwen,
    "qwen3_next": qwen,
    "qwen3_5_moe_text": qwen,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5,
    "nemotron_h": nemotron,
    "kimi_linear": kimi,
    "kimi_k3": kimi_k3,
}

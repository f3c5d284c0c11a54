// The attention nodes: 16-bit and FP8, forward and backward.
#pragma once

#include "pointwise.h"
#include "reader.h"

namespace cudnn_jax {

inline void RequireAttentionDims(const NodeReader& node) {
  const bool is_paged = node.HasInput("page_table");
  node.RequireDims({{"q", "bnth"},
                    {"k", is_paged ? "pkzh" : "bksh"},
                    {"v", is_paged ? "pkzv" : "bksv"},
                    {"page_table", "b1m1"},
                    {"value_page_table", "b1m1"},
                    {"o", "bntv"},
                    {"stats", "bnt1"},
                    {"max", "bnt1"},
                    {"sum_exp", "bnt1"},
                    {"dq", "bnth"},
                    {"dk", "bksh"},
                    {"dv", "bksv"},
                    {"do", "bntv"},
                    {"bias", "BNts"},
                    {"dbias", "BNts"},
                    {"seq_len_q", "b111"},
                    {"seq_len_kv", "b111"}});
}

template <typename Attributes>
Attributes ReadAttentionOptions(NodeReader& node) {
  RequireAttentionDims(node);
  Attributes options;
  options.set_attn_scale(static_cast<float>(node.Get<double>("scale")));
  if (node.HasInput("bias")) options.set_bias(node.Input("bias"));
  if (node.HasInput("seq_len_q")) {
    options.set_padding_mask(true)
        .set_seq_len_q(node.Input("seq_len_q"))
        .set_seq_len_kv(node.Input("seq_len_kv"));
  }
  if (node.HasAttribute("dropout")) {
    options.set_dropout(static_cast<float>(node.Get<double>("dropout")), node.Input("seed"),
                        node.Input("offset"));
  }
  const bool bottom_right = node.HasAttribute("bottom_right") && node.Get<bool>("bottom_right");
  options.set_diagonal_alignment(bottom_right ? fe::DiagonalAlignment_t::BOTTOM_RIGHT
                                              : fe::DiagonalAlignment_t::TOP_LEFT);
  if (node.HasAttribute("left_bound"))
    options.set_diagonal_band_left_bound(node.GetInt("left_bound"));
  if (node.HasAttribute("right_bound"))
    options.set_diagonal_band_right_bound(node.GetInt("right_bound"));
  return options;
}

// The body "score" replaces cuDNN's own masks, so it has to hide the padding too.
template <typename Attributes>
std::shared_ptr<FrontendTensors> ReadScoreBody(NodeReader& node, Attributes& options) {
  auto body = node.NextBody("score");
  if (!body) return nullptr;
  // From 9.21 on, the forward engines refuse a logical node that computes in booleans.
  if (std::is_same_v<Attributes, fe::graph::SDPA_attributes> &&
      fe::detail::get_backend_version() >= 92100) {
    for (Node& each : body->nodes) {
      if (each.kind == "and") each.attributes["compute"] = std::string("float32");
    }
  }
  auto tensors = std::make_shared<FrontendTensors>(node.tensors());
  options.set_padding_mask(false).set_score_mod(AsCallback(std::move(*body), tensors));
  return tensors;
}

inline fe::graph::SDPA_attributes ReadForwardOptions(fe::graph::Graph& graph, NodeReader& node) {
  auto options = ReadAttentionOptions<fe::graph::SDPA_attributes>(node);
  ReadScoreBody(node, options);
  options.set_generate_stats(node.HasOutput("stats"));
  if (node.HasOutput("max")) {
    options.set_logit_max(node.NewOutput("max", graph));
    options.set_score_sum_exp(node.NewOutput("sum_exp", graph));
  }
  if (node.HasInput("page_table")) {
    options.set_paged_attention_k_table(node.Input("page_table"));
    options.set_paged_attention_v_table(node.Input("value_page_table"));
    options.set_paged_attention_max_seq_len_kv(node.GetInt("max_keys"));
  }
  return options;
}

inline void AddSdpa(fe::graph::Graph& graph, NodeReader& node) {
  auto options = ReadForwardOptions(graph, node);
  auto [o, stats] = graph.sdpa(node.Input("q"), node.Input("k"), node.Input("v"), options);
  node.Output("o", o);
  if (stats) node.Output("stats", stats);
}

inline void AddSdpaBackward(fe::graph::Graph& graph, NodeReader& node) {
  auto options = ReadAttentionOptions<fe::graph::SDPA_backward_attributes>(node);
  if (auto tensors = ReadScoreBody(node, options)) {
    if (auto body = node.NextBody("d_score"))
      options.set_score_mod_bprop(AsCallback(std::move(*body), tensors));
  }
  options.set_deterministic_algorithm(node.Get<bool>("deterministic"));
  if (node.HasOutput("dbias")) options.set_dbias(node.NewOutput("dbias", graph));
  if (node.HasAttribute("total_queries")) {
    options.set_max_total_seq_len_q(node.GetInt("total_queries"));
    options.set_max_total_seq_len_kv(node.GetInt("total_keys"));
  }
  auto [dq, dk, dv] =
      graph.sdpa_backward(node.Input("q"), node.Input("k"), node.Input("v"), node.Input("o"),
                          node.Input("do"), node.Input("stats"), options);
  node.Output("dq", dq);
  node.Output("dk", dk);
  node.Output("dv", dv);
}

inline void AddSdpaFp8(fe::graph::Graph& graph, NodeReader& node) {
  auto options = ReadForwardOptions(graph, node);
  auto [o, stats, amax_s, amax_o] =
      graph.sdpa_fp8(node.Input("q"), node.Input("k"), node.Input("v"), node.Input("descale_q"),
                     node.Input("descale_k"), node.Input("descale_v"), node.Input("descale_s"),
                     node.Input("scale_s"), node.Input("scale_o"), options);
  node.Output("o", o);
  if (stats) node.Output("stats", stats);
  // The frontend makes both maxima. One that stays virtual is not computed, but needs a shape.
  for (const auto& amax : {amax_s, amax_o}) amax->set_dim({1, 1, 1, 1}).set_stride({1, 1, 1, 1});
  if (node.HasOutput("amax_o")) node.Output("amax_o", amax_o);
}

inline void AddSdpaFp8Backward(fe::graph::Graph& graph, NodeReader& node) {
  auto options = ReadAttentionOptions<fe::graph::SDPA_fp8_backward_attributes>(node);
  options.set_deterministic_algorithm(node.Get<bool>("deterministic"));
  const auto results = graph.sdpa_fp8_backward(
      node.Input("q"), node.Input("k"), node.Input("v"), node.Input("o"), node.Input("do"),
      node.Input("stats"), node.Input("descale_q"), node.Input("descale_k"),
      node.Input("descale_v"), node.Input("descale_o"), node.Input("descale_do"),
      node.Input("descale_s"), node.Input("descale_dp"), node.Input("scale_s"),
      node.Input("scale_dq"), node.Input("scale_dk"), node.Input("scale_dv"),
      node.Input("scale_dp"), options);
  size_t index = 0;
  for (const char* port : {"dq", "dk", "dv", "amax_dq", "amax_dk", "amax_dv", "amax_dp"}) {
    node.Output(port, results[index++]);
  }
}

}  // namespace cudnn_jax

// The nodes that begin a fusion (convolutions, matmul, pooling), and the reductions that end one.
#pragma once

#include "reader.h"

namespace cudnn_jax {

template <typename Options>
Options ConvolutionOptions(NodeReader& node, size_t axes) {
  return Options()
      .set_pre_padding(node.GetPerAxis("before", axes, 0))
      .set_post_padding(node.GetPerAxis("after", axes, 0))
      .set_stride(node.GetPerAxis("strides", axes, 1))
      .set_dilation(node.GetPerAxis("dilation", axes, 1));
}

// The three kinds relate the same x, w and y, and each gives one of them. There are as many groups
// as x has times the channels of w.
inline void AddConvolution(fe::graph::Graph& graph, NodeReader& node) {
  using namespace fe::graph;
  const size_t axes = node.Rank(node.HasInput("x") ? "x" : "y", 4, 5) - 2;
  const auto letters = [&](const char* all) { return std::string(all, 2 + axes); };
  node.RequireDims({{"x", letters("ncdhw")}, {"w", letters("kitrs")}, {"y", letters("nkopq")}});
  if (node.kind() == "conv") {
    const auto options = ConvolutionOptions<Conv_fprop_attributes>(node, axes);
    node.Output("y", graph.conv_fprop(node.Input("x"), node.Input("w"), options));
  } else if (node.kind() == "conv_data_gradient") {
    const auto options = ConvolutionOptions<Conv_dgrad_attributes>(node, axes);
    node.Output("x", graph.conv_dgrad(node.Input("y"), node.Input("w"), options));
  } else {
    const auto options = ConvolutionOptions<Conv_wgrad_attributes>(node, axes);
    node.Output("w", graph.conv_wgrad(node.Input("y"), node.Input("x"), options));
  }
}

inline void AddMatmul(fe::graph::Graph& graph, NodeReader& node) {
  node.RequireDims({{"y", "bmn"}, {"a", "Bmk"}, {"b", "Bkn"}});
  node.Output("y", graph.matmul(node.Input("a"), node.Input("b"), fe::graph::Matmul_attributes()));
}

// Group e has the rows from starts[e] to the next start, and the last has all that remain.
inline void AddGroupedMatmul(fe::graph::Graph& graph, NodeReader& node) {
  node.RequireDims({{"y", "1mn"}, {"a", "1mk"}, {"b", "ekn"}, {"starts", "e11"}});
  node.Output(
      "y", graph.moe_grouped_matmul(node.Input("a"), node.Input("b"), node.Input("starts"), nullptr,
                                    nullptr, fe::graph::Moe_grouped_matmul_attributes()));
}

inline void AddPool(fe::graph::Graph& graph, NodeReader& node) {
  using Mode = fe::ResampleMode_t;
  const size_t axes = node.Rank("x", 4, 5) - 2;
  node.RequireDims({{"x", std::string("ncdhw", 2 + axes)}, {"y", std::string("ncopq", 2 + axes)}});
  const Mode mode = node.GetChoice<Mode>("mode", {{"mean", Mode::AVGPOOL_INCLUDE_PADDING}});
  auto options = fe::graph::Resample_attributes();
  options.set_generate_index(false)
      .set_resampling_mode(mode)
      .set_padding_mode(fe::PaddingMode_t::ZERO_PAD)
      .set_window(node.GetPerAxis("window", axes, 1))
      .set_stride(node.GetPerAxis("strides", axes, 1))
      .set_pre_padding(node.GetPerAxis("before", axes, 0))
      .set_post_padding(node.GetPerAxis("after", axes, 0));
  node.Output("y", graph.resample(node.Input("x"), options)[0]);
}

// Over the dimensions in which y has size 1.
inline void AddReduction(fe::graph::Graph& graph, NodeReader& node) {
  using Mode = fe::ReductionMode_t;
  const Mode mode = node.GetChoice<Mode>(
      "mode", {{"sum", Mode::ADD}, {"prod", Mode::MUL}, {"max", Mode::MAX}, {"min", Mode::MIN}});
  node.Output("y",
              graph.reduction(node.Input("x"), fe::graph::Reduction_attributes().set_mode(mode)));
}

}  // namespace cudnn_jax

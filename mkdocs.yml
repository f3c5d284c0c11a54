site_name: cudnn-jax
site_dir: build/site
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
exclude_docs: "*.py*"
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            extensions: [docs/fences.py]
            filters: ["!^_", "^__(call|and|or)__$"]
            heading_level: 2
            separate_signature: true
            show_if_no_docstring: true
            show_source: false
            show_submodules: false
nav:
  - index.md
  - Guides:
      - moving.md
      - flax.md
      - accelerate.md
      - sharding.md
      - clusters.md
      - running.md
      - tuning.md
      - graphs.md
      - variants.md
      - limits.md
      - performance.md
  - Ops:
      - attention.md
      - sparse-attention.md
      - serving.md
      - context-parallelism.md
      - deepseek-sparse-attention.md
      - native-sparse-attention.md
      - linear-attention.md
      - causal-convolution.md
      - products.md
      - experts.md
      - norms.md
      - pooling.md
      - cross-entropy.md
      - graph-networks.md
  - Reference:
      - reference/cudnn_jax.md
      - reference/ops.md
      - reference/families.md
      - reference/results.md
      - reference/graph.md
      - reference/flax.md
  - Developing:
      - adding-an-op.md
      - architecture.md
      - building.md

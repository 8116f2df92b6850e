"""The benchmarks of whole models: language models, encoders, the server and the transformers plug-in."""

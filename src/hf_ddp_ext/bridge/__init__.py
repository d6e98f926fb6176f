"""The only place that knows private parts of transformers and accelerate. `contract` lists them."""

"""From a checkpoint's files to one rank's model.

`files` finds them, `stored` opens them, and `checkpoint` gives each tensor one name and reads slices of it. `matrices`
turns those into weights, and `builder` makes a decoder of the weights. `load` does it all. `formats` is for quantized
checkpoints, `lora` for adapters, and `transformers_model` for the families that our decoder lacks.
"""

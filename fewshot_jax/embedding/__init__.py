"""The model: reading inputs, embedding them, its file, pretrained weights and exports."""

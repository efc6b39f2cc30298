"""PyTorch functions for the lowering process to import."""

import os

import torch

from precompile.marker import mark


def affine(x, weights):
    shifted = torch.nn.functional.gelu(x @ weights["w"]) * 2.5 + torch.tensor([1.0, 2.0, 3.0]).to(x.device)
    return {"y": mark("scale", [shifted], [(shifted.shape, shifted.dtype)], by=3)[0]}


def aborts(x, weights):
    os.abort()


def raises(x, weights):
    raise KeyError("no such layer")

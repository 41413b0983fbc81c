"""Derivatives of the determinant at singular matrices: torch's, Apogee's and the exact ones."""

import torch
from torch.autograd.functional import hessian, jacobian

from apogee.linalg import det
from apogee.testing import gradcheck


def expansion(a):
    """The determinant as a polynomial, which autograd differentiates exactly."""
    if len(a) == 1:
        return a[0, 0]
    minors = (torch.cat([a[1:, :j], a[1:, j + 1 :]], 1) for j in range(len(a)))
    return sum((-1) ** j * a[0, j] * expansion(minor) for j, minor in enumerate(minors))


def compare(title, derivative):
    print(f"{title:<44}{'torch':>10}{'apogee':>10}{'exact':>10}")
    columns = []
    for function in (torch.linalg.det, det, expansion):
        try:
            columns.append([f"{round(value, 9) + 0.0:g}" for value in derivative(function).flatten().tolist()])
        except RuntimeError:  # some versions of torch refuse singular matrices
            if function is not torch.linalg.det:
                raise
            columns.append(["error"] * 4)
    for label, row in zip(("[0, 0]", "[0, 1]", "[1, 0]", "[1, 1]"), zip(*columns)):
        print(f"  {label:<42}" + "".join(f"{cell:>10}" for cell in row))
    print()


class DetByInverse(torch.autograd.Function):
    """The textbook gradient, det(A) inv(A)^T, which misses the cofactors where det(A) is 0."""

    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a)
        return torch.linalg.det(a)

    @staticmethod
    def backward(ctx, grad):
        (a,) = ctx.saved_tensors
        return grad * torch.linalg.det(a) * torch.linalg.pinv(a).t()


def main():
    rank_one = torch.tensor([[1.0, 2.0], [2.0, 4.0]], dtype=torch.float64, requires_grad=True)
    rank_three = torch.diag(torch.tensor([1.0, 1.0, 1.0, 0.0], dtype=torch.float64))
    compare("Gradient at [[1, 2], [2, 4]]", lambda f: jacobian(f, rank_one))
    compare("Hessian[3, 3, :2, :2] at diag(1, 1, 1, 0)", lambda f: hessian(f, rank_three)[3, 3, :2, :2])

    print("gradcheck of apogee.linalg.det at [[1, 2], [2, 4]]:", gradcheck(det, (rank_one,)))
    print("gradcheck of the textbook gradient there:")
    try:
        gradcheck(DetByInverse.apply, (rank_one,))
    except RuntimeError as report:
        print(report)


if __name__ == "__main__":
    main()

#pragma once

#include "engine/ops/elementwise.h"

namespace ddp {

// What fusion has a linear layer do to its product, in this order, while that is still at hand.
struct Epilogue {
  enum Function { none, relu, gelu };

  Function activation = none;
  Gelu gelu_form{};
  DropoutMask dropout{};
  Tensor residual{};  // optional: it is added
  Tensor result{};    // optional: it gets the outcome in y's stead, and y keeps a GELU's input

  DDP_ANYWHERE bool drops() const { return dropout.probability != 0; }
  bool is_empty() const { return activation == none && !drops() && !residual; }
  bool is_at_most_relu() const { return activation != gelu && !drops() && !residual && !result; }

  DDP_ANYWHERE float activated(float z) const {
    return activation == gelu ? gelu_form.forward(z) : activation == relu ? rectified(z) : z;
  }
};

// y = x weight^T + bias
struct Linear {
  Tensor x;       // (..., in)
  Tensor weight;  // (out, in)
  Tensor bias;    // (out), optional
  Tensor y;       // (..., out)
  Epilogue epilogue{};

  void declare(Signature& op) {
    epilogue.dropout.declare(op);
    op.reads(x, weight, bias, epilogue.residual)
        .writes(y, epilogue.result)
        .multiplies(static_cast<double>(y.rows()) * y.cols() * x.cols(), x, weight, bias, y)
        .includes(epilogue.activation == Epilogue::relu, "Relu")
        .includes(epilogue.activation == Epilogue::gelu, "Gelu")
        .includes(epilogue.drops(), "Dropout")
        .includes(static_cast<bool>(epilogue.residual), "Add");
  }
  void run(HostLoops& on) const;

  DDP_ANYWHERE const Tensor& output() const { return epilogue.result ? epilogue.result : y; }
  DDP_ANYWHERE bool keeps_gelu_input() const {
    return epilogue.result && epilogue.activation == Epilogue::gelu;
  }

  // The bias and the epilogue, for one element of the product.
  DDP_ANYWHERE void finish(int r, int c, float product) const {
    float z = bias ? product + bias.at(0, c) : product;
    if (keeps_gelu_input()) y.set(r, c, z);
    z = epilogue.activated(z);
    if (epilogue.drops()) z *= DropoutFactors(epilogue.dropout, y, r)[c];
    if (epilogue.residual) z += epilogue.residual.at(r, c);
    output().set(r, c, z);
  }
};

struct LinearBackward {
  Tensor x, weight, bias, dy;
  Gradient dweight, dbias;  // the second is optional, or both
  Tensor dx;                // optional

  // The rest is for fusion to set.
  Tensor relu_y{};         // of a ReLU behind the layer. dy goes through it first, maybe in place
  bool fused_sgd = false;  // dweight and dbias are the parameters, which get -lr x their gradients
  MicroBatch batch{};
  // With a GELU before the layer, dx goes through that too. x is then the GELU's input at first,
  // and becomes its output on the way, so that forward need not keep both.
  bool has_gelu = false;
  Gelu gelu{};

  void declare(Signature& op) {
    const int products = (dx ? 1 : 0) + (dweight ? 1 : 0);
    op.reads(batch, weight, bias, relu_y)
        .reads_or_updates(has_gelu, x)
        .reads_or_updates(static_cast<bool>(relu_y), dy)
        .writes(dweight, dbias, dx)
        .multiplies(products * static_cast<double>(dy.rows()) * dy.cols() * x.cols(), x, weight, dy,
                    dx)
        .includes(static_cast<bool>(relu_y), "Relu")
        .includes(has_gelu, "Gelu")
        .includes(fused_sgd, "Sgd");
    if (dbias) op.fused_sgd = &fused_sgd;  // a GPU sets the step size in the bias's kernel
  }
  void run(HostLoops& on) const;

  DDP_ANYWHERE float gradient_scale() const { return fused_sgd ? -batch.state->lr : 1; }

  // What lies between the product that makes dx and the one that makes dweight.
  DDP_ANYWHERE void through_gelu(int r, int c) const {
    const float input = x.at(r, c);
    dx.set(r, c, gelu.backward(input, dx.at(r, c)));
    x.set(r, c, gelu.forward(input));
  }
};

// A matrix that goes into a product.
struct Operand : Tensor {
  bool transposed = false;

  int inner() const { return transposed ? static_cast<int>(rows()) : cols(); }
};

inline Operand transposed(Tensor matrix) { return {matrix, true}; }

// c = scale a b for each sample, as torch.bmm. Each is (count, rows, cols).
struct BatchedMatmul {
  Operand a, b;
  Tensor c;
  float scale = 1;
};

using LinearOps = std::tuple<Linear, LinearBackward>;

}  // namespace ddp

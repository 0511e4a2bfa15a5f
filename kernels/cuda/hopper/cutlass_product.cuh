#pragma once

// Products by CUTLASS's warp-specialised kernels. Their default schedulers give each tile to one
// block, which walks the inner dimension in order, so the sums are those of product.h.

#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

// One of those headers leaves this warning an error.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

#include "kernels/cuda/hopper/calls.h"
#include "kernels/cuda/products/tile_writer.h"
#include "kernels/ops/experts.h"

namespace tandem::cuda::hopper {

// CUTLASS's epilogue that uses no shared memory, which is here only for the types that it names.
template <bool kGrouped>
struct PlainEpilogue {
  using Stride = cutlass::gemm::TagToStrideC_t<cutlass::layout::ColumnMajor>;
  using Scaling = cutlass::epilogue::thread::LinearCombination<float, 1>;
  using Type = std::conditional_t<
      kGrouped,
      cutlass::epilogue::collective::DefaultEpilogueArray<
          float, Stride*, Stride*, Scaling, cutlass::epilogue::PtrArrayNoSmemWarpSpecialized>,
      cutlass::epilogue::collective::DefaultEpilogue<float, Stride, Stride, Scaling,
                                                     cutlass::gemm::EpilogueDefault>>;
};

// Hands the accumulators to TileWriter. Each warp of a wgmma has 16 features, laid out as the
// result tiles of Mma side by side.
template <bool kGrouped>
class WriterEpilogue : public PlainEpilogue<kGrouped>::Type {
  using Plain = typename PlainEpilogue<kGrouped>::Type;

 public:
  using Arguments = Product;
  using Params = Product;

  template <class Shape>
  static Params to_underlying_arguments(const Shape&, const Arguments& arguments, void*) {
    return arguments;
  }
  template <class... Ignored>
  static size_t get_workspace_size(const Ignored&...) {
    return 0;
  }
  template <class... Ignored>
  static cutlass::Status initialize_workspace(const Ignored&...) {
    return cutlass::Status::kSuccess;
  }
  template <class... Ignored>
  static bool can_implement(const Ignored&...) {
    return true;
  }

  CUTLASS_HOST_DEVICE explicit WriterEpilogue(const Params& product)
      : Plain(typename Plain::Params()), product_(product) {}

  template <class Problem, class Tile, class Place, class Sums, class Mma, class Residue>
  CUTLASS_DEVICE void operator()(Problem, Tile, Place place, const Sums& sums, Mma, Residue,
                                 int thread, char*) const {
    constexpr int kFeatures = cute::size<0>(Tile());
    constexpr int kRows = cute::size<1>(Tile());
    constexpr int kWarps = cute::size(Mma()) / kWarpLanes;
    static_assert(kWarps * kTileFeatures == kFeatures && cute::size(Sums()) == kRows / 2);
    const int matrix = cute::get<3>(place);
    const int first_feature = cute::get<0>(place) * kFeatures + thread / kWarpLanes * kTileFeatures;
    const RowSpan rows = product_.RowsOf(matrix);
    const int first_row = rows.first + cute::get<1>(place) * kRows;
    Floats tiles[kRows / kTileRows];
    TANDEM_UNROLL
    for (int i = 0; i < kRows / 2; ++i) tiles[i / 4].at[i % 4] = sums(i);
    TileWriter(product_, matrix, first_feature, thread % kWarpLanes)
        .Write({first_row, rows.end}, tiles);
  }

 private:
  const Product& product_;  // In the kernel's parameters.
};

// Weights are A, and rows are B. With 64 features two groups of warps take turns at tiles, and with
// 128 they share each.
template <int kFeatures, int kRows, bool kGrouped, bool kFloat8>
struct Gemm {
  template <class T>
  using OneOrMany = std::conditional_t<kGrouped, T*, T>;
  template <class Dense, class Grouped>
  using ByGrouping = std::conditional_t<kGrouped, Grouped, Dense>;

  using Element = std::conditional_t<kFloat8, cutlass::float_e4m3_t, cutlass::bfloat16_t>;
  static constexpr int kAlignment = 16 / sizeof(Element);
  // Small tiles are bound by memory, and fewer, longer stages serve that better.
  static constexpr int kColumns = kFloat8 || kRows <= 64 ? kPartColumns : 64;
  using Tile = cute::Shape<cute::Int<kFeatures>, cute::Int<kRows>, cute::Int<kColumns>>;
  // Two blocks share each tile of rows, where those are the larger part of the traffic.
  static constexpr int kClusterBlocks = !kGrouped && kRows >= 128 ? 2 : 1;
  using Cluster = cute::Shape<cute::Int<kClusterBlocks>, cute::_1, cute::_1>;

  using Scales = cutlass::detail::Sm90BlockwiseScaleConfig<1, 1, kPartColumns>;
  using ScaleLayout = typename Scales::LayoutSFA;
  template <class Layout>
  using Scaled = std::conditional_t<kFloat8, cute::tuple<OneOrMany<Layout>, OneOrMany<ScaleLayout>>,
                                    OneOrMany<Layout>>;

  using Schedule = std::conditional_t<
      kFloat8,
      ByGrouping<cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise,
                 cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8Blockwise>,
      std::conditional_t<kFeatures == 64, cutlass::gemm::KernelTmaWarpSpecializedPingpong,
                         ByGrouping<cutlass::gemm::KernelTmaWarpSpecializedCooperative,
                                    cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative>>>;
  static constexpr int kOtherSharedBytes = 1024;  // Barriers and tensor maps.
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element,
      Scaled<cutlass::layout::RowMajor>, kAlignment, Element, Scaled<cutlass::layout::ColumnMajor>,
      kAlignment, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<kOtherSharedBytes>, Schedule>::CollectiveOp;
  using Epilogue = cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<
      WriterEpilogue<kGrouped>>;
  using Sizes = cute::Shape<int, int, int>;  // Features, rows and columns.
  using Problem =
      ByGrouping<cute::Shape<int, int, int, int>, cutlass::gemm::GroupProblemShape<Sizes>>;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<Problem, Mainloop, Epilogue>;
  using Stride = std::remove_pointer_t<typename Kernel::StrideA>;
  static_assert(Kernel::SharedStorageSize <=
                cutlass::gemm::collective::detail::sm90_smem_capacity_bytes);

  // What CUTLASS takes of one side: the weights, or the rows.
  struct Side {
    const Element* data;
    Stride stride;
    const float* scales;
    ScaleLayout scale_layout;
  };

  // Scales are [matrices, parts, any], and the strides count floats.
  CUTLASS_HOST_DEVICE static ScaleLayout LayOutScales(int count, int parts, int part_stride,
                                                      int matrices, int matrix_stride) {
    using cute::_0;
    using cute::_1;
    return {cute::make_shape(cute::make_shape(_1(), count),
                             cute::make_shape(cute::Int<kPartColumns>(), parts), matrices),
            cute::make_stride(cute::make_stride(_0(), _1()), cute::make_stride(_0(), part_stride),
                              matrix_stride)};
  }

  CUTLASS_HOST_DEVICE static Stride StrideOf(size_t pitch, size_t matrix_bytes) {
    Stride stride;
    cute::get<0>(stride) = pitch / sizeof(Element);
    if constexpr (!kGrouped) cute::get<2>(stride) = matrix_bytes / sizeof(Element);
    return stride;
  }

  CUTLASS_HOST_DEVICE static Side Weights(const Product& p, int matrix) {
    const MatrixView& weights = p.weights;
    return {
        reinterpret_cast<const Element*>(weights.Row(matrix, 0)),
        StrideOf(weights.pitch, weights.bytes),
        reinterpret_cast<const float*>(weights.Scale(matrix, 0, 0)),
        LayOutScales(weights.stored_rows(), weights.columns / kPartColumns, weights.stored_rows(),
                     kGrouped ? 1 : p.matrices, kFloat8 ? weights.bytes / sizeof(float) : 0)};
  }

  CUTLASS_HOST_DEVICE static Side Rows(const Product& p, RowSpan rows) {
    const int parts = p.weights.columns / kPartColumns;
    return {reinterpret_cast<const Element*>(p.Input(0, rows.first)),
            StrideOf(p.in.pitch, p.in.matrix_bytes),
            kFloat8 ? p.InputScale(0, rows.first, 0) : nullptr,
            LayOutScales(rows.end - rows.first, parts, p.rows, kGrouped ? 1 : p.matrices,
                         parts * p.rows)};
  }

  // A grouped product reads these from the device's memory, since only the device knows the sizes.
  struct alignas(256) Groups {
    Sizes sizes[kMaxExperts];
    const Element* data[2][kMaxExperts];
    Stride strides[2][kMaxExperts];
    const float* scales[2][kMaxExperts];
    ScaleLayout scale_layouts[2][kMaxExperts];
  };
};

// A thread for each expert.
template <class Types>
__global__ void ListGroupsKernel(const __grid_constant__ Product product,
                                 typename Types::Groups* groups) {
  const int expert = static_cast<int>(GlobalThread());
  if (expert >= product.matrices) return;
  const RowSpan rows = product.RowsOf(expert);
  groups->sizes[expert] = {product.weights.stored_rows(), rows.end - rows.first,
                           product.weights.columns};
  const typename Types::Side sides[2] = {Types::Weights(product, expert),
                                         Types::Rows(product, rows)};
  TANDEM_UNROLL
  for (int i = 0; i < 2; ++i) {
    groups->data[i][expert] = sides[i].data;
    groups->strides[i][expert] = sides[i].stride;
    groups->scales[i][expert] = sides[i].scales;
    groups->scale_layouts[i][expert] = sides[i].scale_layout;
  }
}

template <int kFeatures, int kRows, bool kGrouped, bool kFloat8>
const char* Multiply(const void* params, CallPlace place) {
  using Types = Gemm<kFeatures, kRows, kGrouped, kFloat8>;
  using Groups = typename Types::Groups;
  const auto& call = *static_cast<const ProductCall*>(params);
  const Product& product = call.product;
  typename Types::Kernel::Arguments arguments;
  arguments.epilogue = product;
  arguments.hw_info.sm_count = call.multiprocessors;
  if (cudaGetDevice(&arguments.hw_info.device_id) != cudaSuccess) return "there is no device";
  if constexpr (kGrouped) {
    constexpr int kThreads = 128;
    auto* groups = reinterpret_cast<Groups*>(call.scratch);
    ListGroupsKernel<Types>
        <<<DivideUp(product.matrices, kThreads), kThreads, 0, place.stream>>>(product, groups);
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    arguments.problem_shape = {product.matrices, groups->sizes, nullptr};
    arguments.mainloop = {groups->data[0], groups->strides[0], groups->data[1], groups->strides[1]};
    if constexpr (kFloat8) {
      arguments.mainloop.ptr_SFA = groups->scales[0];
      arguments.mainloop.layout_SFA = groups->scale_layouts[0];
      arguments.mainloop.ptr_SFB = groups->scales[1];
      arguments.mainloop.layout_SFB = groups->scale_layouts[1];
    }
  } else {
    const typename Types::Side weights = Types::Weights(product, 0);
    const typename Types::Side rows = Types::Rows(product, product.RowsOf(0));
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    arguments.problem_shape = {product.weights.stored_rows(), product.rows, product.weights.columns,
                               product.matrices};
    arguments.mainloop = {weights.data, weights.stride, rows.data, rows.stride};
    if constexpr (kFloat8) {
      arguments.mainloop.ptr_SFA = weights.scales;
      arguments.mainloop.layout_SFA = weights.scale_layout;
      arguments.mainloop.ptr_SFB = rows.scales;
      arguments.mainloop.layout_SFB = rows.scale_layout;
    }
  }

  cutlass::gemm::device::GemmUniversalAdapter<typename Types::Kernel> gemm;
  if (sizeof(Groups) + gemm.get_workspace_size(arguments) > kScratchBytes) {
    return "CUTLASS asks for more scratch memory than it is given";
  }
  cutlass::Status status = gemm.can_implement(arguments);
  if (status == cutlass::Status::kSuccess) {
    status = gemm.run(arguments, call.scratch + sizeof(Groups), place.stream, nullptr,
                      /*launch_with_pdl=*/place.dependent && !kGrouped && !kFloat8);
  }
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}

}  // namespace tandem::cuda::hopper

#include "io/case_file/writer.hpp"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <algorithm>

#include "helpers.hpp"
#include "io/atomic_file.hpp"

namespace attn::test {
namespace {

namespace fs = std::filesystem;

CaseContents contents_of(const SavedCase& saved) { return {saved.problem, saved.tensors, saved.origins}; }
SavedCase read_back(const fs::path& path) { return read_calls({path}, {}).at(0).readings.at(0); }
SavedCase views() { return read_calls({kData / "views.pt"}, {Layout::bhsd})[0].readings[0]; }

TEST(CaseFile, KeepsValuesAndPlacement) {
  const Scratch folder;
  const SavedCase saved = views();
  CaseContents contents = contents_of(saved);
  contents.problem.dropout_seed = ~uint64_t{0};
  contents.trial = R"({"stream": "side"})";
  contents.kernel = "mine.py:f";
  contents.align_stated = false;
  contents.extras["good_out"] = saved.tensors[Role::v];
  contents.environment["gpu"] = "none";
  const fs::path path = write_new_case(folder.path / "new", "mismatch", contents);
  const SavedCase again = read_back(path);
  EXPECT_EQ(again.problem, contents.problem);
  EXPECT_EQ(again.trial, contents.trial);
  EXPECT_EQ(again.kernel, contents.kernel);
  EXPECT_TRUE(!again.align_stated);
  for (const Role role : {Role::q, Role::k, Role::v}) {
    EXPECT_TRUE(has_pattern(again.tensors[role], role));
    EXPECT_EQ(again.origins[role].stride, saved.origins[role].stride);
    EXPECT_EQ(again.origins[role].offset, saved.origins[role].offset);
    EXPECT_EQ(again.origins[role].storage, again.origins[Role::q].storage);
  }
  EXPECT_EQ(read_tensors({path}, {}).at(0).name, "extras.good_out");
}

TEST(CaseFile, KeepsEveryBitPatternOfEachType) {
  const Scratch folder;
  for (const DType dtype : {DType::e4m3, DType::bf16, DType::f16, DType::f32}) {
    std::vector<uint16_t> bits(1 << 16);
    for (size_t i = 0; i < bits.size(); ++i) bits[i] = i;
    // The sign of a NaN in fp8 is not kept.
    if (dtype == DType::e4m3)
      std::replace_if(
          bits.begin(), bits.end(), [](int pair) { return (pair & 0xff) == 0xff || pair >= 0xff00; }, 0x7f7f);
    CaseContents contents{
        {.dtype = dtype, .q_len = (1 << 11) / size_of(dtype), .kv_len = (1 << 11) / size_of(dtype)}};
    const TensorView view = TensorView::dense(bits.data(), dtype, contents.problem.shape_of(Role::q));
    for (const Role role : {Role::q, Role::k, Role::v}) contents.tensors[role] = view;
    const SavedCase again = read_back(write_new_case(folder.path, "bits", contents));
    ASSERT_EQ(again.tensors[Role::q].dtype, dtype);
    EXPECT_EQ(std::memcmp(again.tensors[Role::q].data, bits.data(), view.span_bytes()), 0) << name_of(dtype);
  }
}

TEST(CaseFile, StoresNeitherGapsNorRepeats) {
  const Scratch folder;
  const Array values = counting({64});
  CaseContents contents{
      {.batch = 1000, .heads = 8, .kv_heads = 8, .q_len = 4, .kv_len = 0, .head_dim = 16, .v_dim = 16}};
  contents.tensors[Role::q] = {values.data, DType::bf16, {1000, 8, 4, 16}, {0, 0, 1, 4}, true};
  contents.tensors[Role::k] = contents.tensors[Role::v] =
      TensorView::dense(nullptr, DType::bf16, {1000, 8, 0, 16});
  contents.origins[Role::q].stride = {0, 0, int64_t{1} << 33, 1};
  const fs::path path = write_new_case(folder.path, "sparse", contents);
  EXPECT_LT(fs::file_size(path), 16384);
  const SavedCase again = read_back(path);
  EXPECT_EQ(again.tensors[Role::q].at({999, 7, 3, 2}), 11);
  EXPECT_EQ(again.origins[Role::q].stride[kRow], int64_t{1} << 33);
}

TEST(CaseFile, MayHoldOnlyARecipe) {
  const Scratch folder;
  const CaseContents contents{.problem = {.q_len = 1 << 20}, .trial = "{}", .note = "too large"};
  const SavedCase again = read_back(write_new_case(folder.path, "large", contents));
  EXPECT_TRUE(again.recipe_only);
  EXPECT_EQ(again.problem.q_len, 1 << 20);
  EXPECT_TRUE(mentions(again.assumed, "too large"));
}

TEST(CaseFile, NeverReplacesAFile) {
  const Scratch folder;
  const SavedCase saved = views();
  const fs::path theirs = folder.write("case-1.h5", "theirs");
  EXPECT_EQ(write_new_case(folder.path, "case", contents_of(saved)).filename(), "case-2.h5");
  EXPECT_ERROR(write_case(theirs, contents_of(saved)), "case-1.h5: it exists already");
  EXPECT_ERROR(write_text_file(theirs, "ours", IfExists::fail), "File exists");
  EXPECT_EQ(test::contents_of(theirs), "theirs");
  EXPECT_EQ(folder.file_count(), 2);
  write_text_file(theirs, "ours", IfExists::replace);
  EXPECT_EQ(test::contents_of(theirs), "ours");
}

TEST(CaseFile, AFailedWriteLeavesNothing) {
  const Scratch folder;
  const SavedCase saved = views();
  rlimit before = {};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{1000, before.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  const std::string error = error_of([&] { write_case(folder.path / "a.h5", contents_of(saved)); });
  setrlimit(RLIMIT_FSIZE, &before);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "a.h5: cannot be written: File too large", error);
  EXPECT_EQ(folder.file_count(), 0);
  EXPECT_ERROR(write_case(folder.path / "absent/a.h5", contents_of(saved)), "No such file or directory");
  EXPECT_ERROR(write_case(folder.path / "a.h5", contents_of(saved)), "no error");
}

}  // namespace
}  // namespace attn::test

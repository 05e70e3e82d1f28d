/* Includes the file HOOKS from this level's folder, or from none/ if the level has no such file.
 *
 * A hook is an inline function, named simd_*, that does as much of a loop as suits an instruction
 * set. The algorithm's plain loop does the rest, and the bytes are the same either way. The hooks
 * in none/ do nothing, and their comments say what any other must do. A file of hooks may use
 * whatever its algorithm declares before including it.
 */
#define QUOTE(text) #text
/* clang-format off */
#define PATH(folder, file) QUOTE(folder/file)
/* clang-format on */

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#if __has_include(PATH(SIMD_FOLDER, HOOKS))
#include PATH(SIMD_FOLDER, HOOKS)
#else
#include PATH(none, HOOKS)
#endif
#pragma GCC diagnostic pop

#undef QUOTE
#undef PATH
#undef HOOKS

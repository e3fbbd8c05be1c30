#include "ctl/numeric/number_text.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NumPy's defaults. */
#define PRECISION 8
#define SMALLEST_POSITIONAL 1e-4
#define WIDEST_RATIO 1000

#define HALF_DIGITS 11
#define HALF_MIN_EXPONENT (-13)

typedef struct digits {
    char text[64];
} digits;

static double rounded_to(wfs_dtype dtype, double number)
{
    int exponent;
    if (dtype != WFS_DTYPE_F16)
        return dtype == WFS_DTYPE_F32 ? (float)number : number;
    frexp(number, &exponent);
    int shift = HALF_DIGITS - (exponent < HALF_MIN_EXPONENT ? HALF_MIN_EXPONENT : exponent);
    return ldexp(nearbyint(ldexp(number, shift)), -shift);
}

static int at_least(int a, int b)
{
    return a > b ? a : b;
}

static digits print(double number, bool is_scientific, bool has_plus, int decimals)
{
    digits d = {"+"};
    size_t skipped = has_plus && !signbit(number);
    snprintf(d.text + skipped, sizeof(d.text) - 1, is_scientific ? "%#.*e" : "%#.*f", decimals,
             number);
    return d;
}

/* With a point, and no zeros at the end of at most MOST decimals. */
static digits shortest(wfs_dtype dtype, double number, bool is_scientific, bool has_plus, int most)
{
    digits d = print(number, is_scientific, has_plus, 0);
    for (int decimals = 1; decimals <= most && rounded_to(dtype, strtod(d.text, NULL)) != number;
         decimals++)
        d = print(number, is_scientific, has_plus, decimals);
    char *end = strchrnul(d.text, 'e');
    char *last = end;
    while (last[-1] == '0')
        last--;
    memmove(last, end, strlen(end) + 1);
    return d;
}

static double positional_limit(wfs_dtype dtype, double of_doubles)
{
    if (dtype == WFS_DTYPE_F16)
        return 1e3;
    if (dtype == WFS_DTYPE_F32)
        return 1e6;
    return of_doubles;
}

static bool needs_exponents(wfs_dtype dtype, const double *numbers, size_t count, size_t step)
{
    double least = INFINITY;
    double greatest = 0;
    for (size_t i = 0; i < count; i++) {
        double size = fabs(numbers[i * step]);
        if (size && isfinite(size)) {
            least = fmin(least, size);
            greatest = fmax(greatest, size);
        }
    }
    return greatest >= positional_limit(dtype, 1e8) ||
           least < rounded_to(dtype, SMALLEST_POSITIONAL) ||
           rounded_to(dtype, greatest / least) > WIDEST_RATIO;
}

static const char *name_of(double number, bool has_plus)
{
    if (isnan(number))
        return has_plus ? "+nan" : "nan";
    if (number < 0)
        return "-inf";
    return has_plus ? "+inf" : "inf";
}

wfs_column wfs_column_for(wfs_dtype dtype, bool has_plus, const double *numbers, size_t count,
                          size_t step)
{
    wfs_column c = {dtype, has_plus, needs_exponents(dtype, numbers, count, step)};
    int widest_name = 0;
    for (size_t i = 0; i < count; i++) {
        double number = numbers[i * step];
        if (!isfinite(number)) {
            widest_name = at_least(widest_name, (int)strlen(name_of(number, has_plus)));
            continue;
        }
        digits d = shortest(dtype, number, c.is_scientific, has_plus, PRECISION);
        const char *point = strchr(d.text, '.');
        const char *exponent = strchrnul(d.text, 'e');
        c.left = at_least(c.left, (int)(point - d.text));
        c.decimals = at_least(c.decimals, (int)(exponent - point - 1));
        c.exponent_digits = at_least(c.exponent_digits, (int)strlen(exponent) - 2);
    }
    c.right = c.decimals + (c.is_scientific ? c.exponent_digits + 2 : 0);
    c.left = at_least(c.left, widest_name - c.right - 1);
    return c;
}

void wfs_column_add(wfs_text *out, const wfs_column *c, double number)
{
    if (!isfinite(number)) {
        wfs_text_printf(out, "%*s", c->left + c->right + 1, name_of(number, c->has_plus));
        return;
    }
    digits d;
    if (c->is_scientific)
        d = print(number, true, c->has_plus, c->decimals);
    else
        d = shortest(c->dtype, number, false, c->has_plus, PRECISION);
    char *point = strchr(d.text, '.');
    *point = '\0';
    wfs_text_printf(out, "%*s.", c->left, d.text);
    if (c->is_scientific)
        wfs_text_printf(out, "%.*s%0*ld", c->decimals + 2, point + 1, c->exponent_digits,
                        strtol(point + c->decimals + 3, NULL, 10));
    else
        wfs_text_printf(out, "%-*s", c->right, point + 1);
}

void wfs_scalar_text(wfs_text *out, wfs_dtype dtype, double number, bool is_part)
{
    if (!isfinite(number)) {
        wfs_text_puts(out, name_of(number, false));
        return;
    }
    bool is_scientific = number && (fabs(number) < SMALLEST_POSITIONAL ||
                                    fabs(number) >= positional_limit(dtype, 1e16));
    digits d = shortest(dtype, number, is_scientific, false, DBL_DECIMAL_DIG + 4);
    const char *rest = strchr(d.text, '.') + 1;
    bool is_whole = !*rest || *rest == 'e';
    const char *point = ".";
    if (is_whole)
        point = is_scientific || is_part ? "" : ".0";
    wfs_text_printf(out, "%.*s%s%s", (int)(rest - 1 - d.text), d.text, point, rest);
}

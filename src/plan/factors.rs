//! The divisors of a 64-bit number, by Miller and Rabin's test and Pollard's rho.

/// As witnesses, these decide primality for every 64-bit number.
const SMALL_PRIMES: [u64; 12] = [2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37];

/// The divisors of `n` up to `limit`, in no order. Both are at least 1.
pub(super) fn divisors(n: u64, limit: u64) -> Vec<u64> {
    let mut divisors = vec![1];
    for equal_primes in prime_factors(n).chunk_by(|a, b| a == b) {
        let without = divisors.len();
        let mut power = 1;
        for prime in equal_primes {
            power *= prime;
            divisors.extend_from_within(..without);
            divisors.iter_mut().rev().take(without).for_each(|divisor| *divisor *= power);
        }
        divisors.retain(|&divisor| divisor <= limit);
    }
    divisors
}

/// In rising order, with repeats.
fn prime_factors(n: u64) -> Vec<u64> {
    let (mut primes, mut unsplit) = (Vec::new(), vec![n]);
    while let Some(n) = unsplit.pop() {
        match proper_factor(n) {
            Some(factor) => unsplit.extend([factor, n / factor]),
            None if n > 1 => primes.push(n),
            None => {}
        }
    }
    primes.sort_unstable();
    primes
}

fn proper_factor(n: u64) -> Option<u64> {
    if let Some(&prime) = SMALL_PRIMES.iter().find(|&&prime| n.is_multiple_of(prime)) {
        return (prime < n).then_some(prime);
    }
    if n == 1 || SMALL_PRIMES.iter().all(|&witness| is_probable_prime(n, witness)) {
        return None;
    }
    (1..n).map(|increment| rho(n, increment)).find(|&factor| factor != n)
}

/// Miller and Rabin's test of an odd `n` above `witness`.
fn is_probable_prime(n: u64, witness: u64) -> bool {
    let twos = (n - 1).trailing_zeros();
    let mut x = power(witness, (n - 1) >> twos, n);
    x == 1
        || (0..twos).any(|_| {
            let before = x;
            x = multiply(x, x, n);
            before == n - 1
        })
}

/// A factor above 1 of the composite `n`. It is `n` itself if this `increment` was unlucky.
fn rho(n: u64, increment: u64) -> u64 {
    /// Steps that share one greatest common divisor, which costs far more than a step.
    const BATCH: usize = 32;
    let step = |x: u64| ((u128::from(x) * u128::from(x) + u128::from(increment)) % u128::from(n)) as u64;
    let (mut slow, mut fast) = (2, 2);
    loop {
        let gaps: [u64; BATCH] = std::array::from_fn(|_| {
            (slow, fast) = (step(slow), step(step(fast)));
            slow.abs_diff(fast)
        });
        if gcd(gaps.iter().fold(1, |product, &gap| multiply(product, gap, n)), n) > 1 {
            return gaps.iter().map(|&gap| gcd(gap, n)).find(|&factor| factor > 1).unwrap_or(n);
        }
    }
}

fn multiply(a: u64, b: u64, modulus: u64) -> u64 {
    (u128::from(a) * u128::from(b) % u128::from(modulus)) as u64
}

fn power(base: u64, exponent: u64, modulus: u64) -> u64 {
    (0..u64::BITS - exponent.leading_zeros()).rev().fold(1, |result, bit| {
        let squared = multiply(result, result, modulus);
        if exponent >> bit & 1 == 1 { multiply(squared, base, modulus) } else { squared }
    })
}

fn gcd(a: u64, b: u64) -> u64 {
    if a == 0 { b } else { gcd(b % a, a) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_trial_division() {
        for n in 1..5000 {
            let mut found = divisors(n, 100);
            found.sort_unstable();
            assert_eq!(found, (1..=100).filter(|&divisor| n % divisor == 0).collect::<Vec<_>>(), "{n}");
        }
    }

    #[test]
    fn splits_squares_semiprimes_and_strong_pseudoprimes() {
        assert_eq!(prime_factors(2_147_483_647 * 2_147_483_647), [2_147_483_647; 2]);
        assert_eq!(prime_factors(2_147_483_647 * 4_294_967_291), [2_147_483_647, 4_294_967_291]);
        assert_eq!(prime_factors(3_825_123_056_546_413_051), [149_491, 747_451, 34_233_211]);
        assert_eq!(prime_factors((1 << 61) - 1), [(1 << 61) - 1]);
    }
}

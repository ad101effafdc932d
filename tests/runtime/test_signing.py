"""Signatures. The fixed one below must verify in every release."""

import base64
import hashlib

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from loopwright_runtime import signing
from loopwright_runtime.errors import ArtifactError

KEY, OTHER = signing.PrivateKey(bytes(range(32))), signing.PrivateKey(bytes(32))
HASH = hashlib.sha256(b"code").hexdigest()
FIELDS = {
    "operator": "op1-abc",
    "sizes": {"M": {"min": 1, "max": 8}, "é": 4},
    "target": "cpu:x86-64-v3",
    "threads": 2,
    "constant": ["W", "Bias"],
    "numerics": "default",
}
SIGNATURE = signing.sign(KEY, HASH, FIELDS)


def test_the_message_is_the_one_in_the_manual():
    message = (
        f'loopwright artifact signature v1\n{{"artifact":"{HASH}","constant":["Bias","W"],"numerics":"default",'
        '"operator":"op1-abc","sizes":{"M":{"max":8,"min":1},"\\u00e9":4},"target":"cpu:x86-64-v3","threads":2}'
    )
    public = "03a107bff3ce10be1d70dd18e74bc09967e4d6309ba50d5f1ddc8664125531b8"
    version, signer, value = SIGNATURE.split(":")
    assert str(KEY.public) == f"lwpub1:{public}"
    assert (version, signer) == ("lwsig1", hashlib.sha256(bytes.fromhex(public)).hexdigest()[:16])
    Ed25519PublicKey.from_public_bytes(bytes.fromhex(public)).verify(base64.b64decode(value), message.encode())


@pytest.mark.parametrize(
    "keys", [KEY.public, f"\ufeff {KEY.public}\r\n", f"{OTHER.public}, {KEY.public}", [KEY.public]]
)
def test_any_of_the_trusted_keys_will_do(keys):
    assert KEY.public in signing.read_public_keys(keys)
    signing.verify(keys, SIGNATURE, HASH, FIELDS | {"constant": ["Bias", "W"], "seconds": 0.1})


@pytest.mark.parametrize(
    "change",
    [
        {"operator": "op1-abd"},
        {"sizes": {"M": {"min": 1, "max": 9}, "é": 4}},
        {"target": "cpu:x86-64-v4"},
        {"threads": 3},
        {"constant": ["W"]},
        {"constant": None},
        {"numerics": "fixed"},
    ],
)
def test_a_signature_holds_for_one_key(change):
    with pytest.raises(ArtifactError, match="does not match"):
        signing.verify(KEY.public, SIGNATURE, HASH, FIELDS | change)


@pytest.mark.parametrize(
    ("signature", "cause"),
    [
        (None, "not signed"),
        (SIGNATURE[:-3], "damaged"),
        (SIGNATURE.replace("lwsig1", "lwsig2"), "newer release"),
        (signing.sign(KEY, "0" * 64, FIELDS), "does not match"),
        (signing.sign(OTHER, HASH, FIELDS), f"signed by the key {OTHER.public.id}"),
        (signing.sign(OTHER, HASH, FIELDS).replace(OTHER.public.id, KEY.public.id), "does not match"),
    ],
)
def test_a_bad_signature_is_refused_with_the_cause(signature, cause):
    with pytest.raises(ArtifactError, match=cause):
        signing.verify(KEY.public, signature, HASH, FIELDS)


@pytest.mark.parametrize("text", ["", " ", "lwpub1:00", f"{KEY.public},x", KEY.reveal()])
def test_what_is_no_public_key_is_refused_and_not_repeated(text):
    with pytest.raises(ValueError, match="lwpub1:") as refusal:
        signing.read_public_keys(text)
    assert KEY.seed.hex() not in str(refusal.value) + repr(KEY)


def test_a_key_file_may_have_been_through_an_editor(tmp_path):
    (tmp_path / "key").write_text(f" {KEY.reveal()}\r\n", "utf-8-sig")
    assert signing.PrivateKey.read(tmp_path / "key") == KEY

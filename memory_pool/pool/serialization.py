"""The saved pool format: safetensors, with counters as JSON in the header.

The format is specified in docs/records.md.
"""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from evals.errors import UserError
from evals.storage.atomic_files import write_file_atomically
from memory_pool.pool.state import Pool
from memory_pool.storage.long_term import UNKNOWN_WRITE_ID, LongTermStore
from memory_pool.storage.rows import RowTensors

POOL_FORMAT_VERSION = 2
_HEADER_KEY = "forgetlab.pool"


def save_pool(pool: Pool, path: Path, weights_hash: str) -> None:
    """Compact `pool` and write it to `path` atomically, so that only reachable rows are saved.

    `weights_hash` identifies the model's weights, and `restore_pool` verifies it.

    Raises:
        UserError: If `path` cannot be written.
    """
    pool.compact_storage(spare_row_count=0)
    rows = pool.row_store.rows[: pool.row_store.used_row_count]
    ledger_tensors, ledger_values = pool.ledger.export_state()
    tensors = {
        "rows.keys": rows.keys,
        "rows.values": rows.values,
        "rows.hidden": rows.hidden,
        "rows.cues": rows.retrieval_keys,
    }
    tensors |= {f"ledger.{name}": tensor for name, tensor in ledger_tensors.items()}
    for write_id, compute_surprisal in pool.surprisal_by_write.items():
        # The surprisal of evicted tokens is zeroed, so that the file does not leak it.
        live_positions = pool.ledger.position[pool.ledger.write_id == write_id]
        tensors[f"surprisal.{write_id}"] = torch.zeros_like(compute_surprisal()).index_put(
            (live_positions,), compute_surprisal()[live_positions]
        )
    header = {
        "format": POOL_FORMAT_VERSION,
        "weights": weights_hash,
        "ledger": ledger_values,
        "size": pool.ledger.size,
        "newest": pool.last_write_row_count,
    }
    if store := pool.long_term_store:
        tensors |= {
            "long_term.address": store.address,
            "long_term.age": store.age,
            "long_term.recall": store.recall,
            "long_term.alive": store.alive,
            "long_term.write_id": store.write_id,
        }
        header["long_term"] = {
            "staged_rows": store.staged_rows,
            "staged_writes": store.staged_writes,
        }
    contiguous_tensors = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    try:
        with write_file_atomically(path) as temporary_path:
            save_file(contiguous_tensors, temporary_path, {_HEADER_KEY: json.dumps(header)})
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {path} ({error}); specify a writable path") from error


def restore_pool(pool: Pool, path: Path, weights_hash: str) -> None:
    """Replace the contents of `pool` with the pool saved at `path`.

    `pool` is modified only after the entire file has been read.

    Raises:
        UserError: If `path` is not a saved pool, has a newer format, or does not match
            `weights_hash`.
    """
    try:
        header = json.loads((safe_open(path, "pt").metadata() or {})[_HEADER_KEY])
        if header["format"] > POOL_FORMAT_VERSION:
            raise UserError(
                f"{path} has format {header['format']}, newer than {POOL_FORMAT_VERSION}; "
                "upgrade forgetlab"
            )
        if header["weights"] != weights_hash:
            raise UserError(f"{path} was saved with other weights; load the model that saved it")
        tensors = load_file(path)
        if header["format"] == 1:  # Format 1 has no empty slots and no metadata for purging.
            header["ledger"] |= {"digests": {}, "skipped": []}
            if (address := tensors.get("long_term.address")) is not None:
                tensors["long_term.write_id"] = torch.full_like(address, UNKNOWN_WRITE_ID)
    except (OSError, SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise UserError(
            f"{path} is not a saved pool ({error}); specify a file written by save()"
        ) from None
    device = pool.ledger.address.device

    def select_tensors(prefix: str) -> dict[str, torch.Tensor]:
        return {
            key.removeprefix(prefix): tensor.to(device)
            for key, tensor in tensors.items()
            if key.startswith(prefix)
        }

    columns = select_tensors("rows.")
    rows = RowTensors(columns["keys"], columns["values"], columns["hidden"], columns["cues"])
    pool.row_store.reset_storage(len(rows))
    pool.row_store.add_rows(rows)
    pool.ledger.restore_state(select_tensors("ledger."), header["ledger"])
    pool.ledger.size = header["size"]
    pool.last_write_row_count = header["newest"]
    pool.surprisal_by_write = {
        int(write_id): surprisal.clone
        for write_id, surprisal in select_tensors("surprisal.").items()
    }
    if pool.long_term_store:
        columns = select_tensors("long_term.")
        pool.long_term_store = LongTermStore(
            pool.long_term_store.retrieval_config,
            address=columns["address"],
            age=columns["age"],
            recall=columns["recall"],
            alive=columns["alive"],
            write_id=columns["write_id"],
            staged_rows=header["long_term"]["staged_rows"],
            staged_writes=header["long_term"]["staged_writes"],
        )

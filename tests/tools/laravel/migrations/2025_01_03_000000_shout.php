<?php

use Illuminate\Database\Capsule\Manager as DB;

return new class extends Illuminate\Database\Migrations\Migration {
    public function up()
    {
        DB::statement("update customer set email = upper(email)");
    }
};
